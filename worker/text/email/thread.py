"""Telling a message from the earlier ones that it quotes or forwards, and whether it needs them."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from ahocorasick_rs import AhoCorasick

from worker.text.email.lines import (
    ADDRESS,
    CJK,
    DECORATION,
    TROUBLE,
    bare,
    is_contact,
    is_personal,
    is_request,
    is_sentence,
    lower_case_words,
)
from worker.text.wording import HEADERS, any_of, folded, patterns, phrases, words

_MAX_MARK_CHARS = 300
_MAX_SEPARATOR_CHARS = 120
_MAX_HEADER_LINES = 24
_MAX_QUOTATION_LINES = 6
_QUOTE_MARKS = (">", "＞", "&gt;")
_QUOTE_MARK = re.compile(r"\s*+(?:[>＞]|&gt;) ?")
_TIME = re.compile(r"\d(?::|h|時)\d\d|(?:kl\.?|klo) \d|[a-z] \d\d\.\d\d,? ")
# A year, or three numbers. With a digit in front, a search skips to the next one.
_DATE = re.compile(r"\d(?:\d(?<=19|20|25|٢٠|۲۰)(?<!\d{3})\d\d(?!\d)|[./-]\d\d?[./-]\d\d)")
_WROTE = re.compile(any_of(phrases.WROTE))
_find_wrote = AhoCorasick(phrases.WROTE).find_matches_as_indexes
_OPENS_WITH_DATE = re.compile(
    rf"[\s*_-]*+(?:{any_of(phrases.BEFORE_DATE)} |[在于於]|\d|\w{{2,11}}\.?,? \d)", re.IGNORECASE
)
_ABOVE_THIS_LINE = re.compile(any_of(phrases.ABOVE_THIS_LINE))
_HEADER_KINDS = {name: kind for kind, names in HEADERS.items() for name in names}
_HEADER = re.compile(r"[\s*|]*+([^:：*]{1,16}+)\**+[:：]\**+(.*)")
# What Zendesk and ServiceNow write above each comment.
_STAMP = r"[A-Z][a-z]{2} \d\d?, \d{4},? \d\d?:\d\d(?: [AP]M)? [A-Z]{2,4}(?:[+-][\d:]{1,5})?"
_NAME = r"[A-Z][\w.'-]{0,20}+(?: [A-Z][\w.'-]{0,20}+){0,3}"
_COMMENT_STAMP = re.compile(
    rf"{_NAME}(?:(?: \([^()]{{1,60}}+\))?, | \([^()]{{1,60}}+\)\n){_STAMP}"
    r"|[\d./-]{10} [\d:]{5,8}(?: [A-Z]{2,4}){0,2} - .{1,60}(?:Additional comments|Work notes)\)?"
)
_CODE = re.compile(r"[\\{}=$]|\w\(|@\d| --?[a-z]|\d\d:\d\d:\d\d|^>>> ")
_SEPARATORS = {
    **dict.fromkeys(phrases.ORIGINAL_MESSAGE, False),
    **dict.fromkeys(phrases.FORWARDED_MESSAGE, True),
}
_ANY_HEADER = re.compile(
    r"[\s*]*+((?:(?!mail)[^\d:：*@.,]){1,20}+)\**+[:：]\**+(.*)", re.IGNORECASE
)

# Every mark has one of these, a time of day or an address.
_FROM = [name + after for name in HEADERS["from"] for after in (":", " :", "*")]
_CLUES = [*_QUOTE_MARKS, "：", *_FROM, *_SEPARATORS, *phrases.WROTE, *phrases.ABOVE_THIS_LINE]
_find_clues = AhoCorasick(_CLUES).find_matches_as_indexes
_TIME_OR_DOMAIN = re.compile(r":\d\d|@[\w-]++\.\w")
_WRAPPED_ADDRESS = re.compile(r"(<[^\s<>@]{1,64}+@[^\s<>]{1,100}+)\n>")
# Help desks and exports often lose a mail's line breaks.
_RUN_IN_ATTRIBUTION = re.compile(
    rf"{any_of(word.capitalize() for word in phrases.BEFORE_DATE)} (?:\w{{2,11}}+\.?,? ){{0,2}}\d"
    rf"(?:(?![.!?] [A-Z]\w [A-Z\d]).){{5,160}}?{_WROTE.pattern}(?:\(a\))?(?: ?:| [^:\n]{{1,100}}+:)"
)
_RUN_IN_SEPARATOR = re.compile(
    rf"(?<!-)-{{2,40}}+ ?(?i:{any_of(_SEPARATORS)}) ?-{{2,40}}+|##- [^#\n]{{1,80}}-##"
)


class Mark(NamedTuple):
    """Lines that a mail client puts before an earlier message."""

    end: int
    forwards: bool = False  # or the sender's words lead up to it
    subject: str = ""
    is_reply: bool = True  # a form, a voicemail and a forward have a block of headers too
    voice: int = 0  # 1 if the message is to a desk, and -1 if it is from one
    may_indent: bool = False  # as Outlook for Mac does, which puts the name in quotation marks

    def below(self, above: "Mark | None") -> "Mark":
        forwards, subject = (above.forwards, above.subject) if above else (False, "")
        return self._replace(forwards=self.forwards or forwards, subject=self.subject or subject)


@dataclass
class Message:
    own: list[str] = field(default_factory=list)
    earlier: list[str] = field(default_factory=list)  # with one level of `>` taken off
    mark: Mark | None = None  # above the earlier message


def _lines(text: str) -> list[str]:
    """With each mark on a line of its own."""
    if ">" in text:
        text = _WRAPPED_ADDRESS.sub(r"\1>", text)
    if "--" in text or "##" in text:
        text = "\n".join(
            line if _is_quoted(line) else _RUN_IN_SEPARATOR.sub("\n\\g<0>\n", line)
            for line in text.split("\n")
        )
    if ":" in text:
        text = "\n".join(map(_break_at_headers, text.split("\n")))
    return [line.rstrip() for line in text.split("\n")]


def split_message(text: str) -> Message:
    if not (_find_clues(text.lower()) or _TIME_OR_DOMAIN.search(text)):
        return Message([line.rstrip() for line in text.split("\n")])
    lines = _lines(text)
    message, at, last_own = Message(), 0, ""
    last_fence = max((i for i, line in enumerate(lines) if line.startswith("```")), default=0)
    while at < len(lines):
        line, end = lines[at], at + 1
        if line.startswith("```") and at < last_fence:
            end = 1 + next(i for i in range(end, len(lines)) if lines[i].startswith("```"))
            message.own += lines[at:end]
        elif _is_quoted(line):
            end = _end_of_run(lines, at, _QUOTE_MARKS)
            quote = [_QUOTE_MARK.sub("", x, count=1) for x in lines[at:end]]
            if not message.earlier and (inner := _mark_at(quote, _next_text(quote, 0))):
                message.mark = inner._replace(subject="").below(message.mark)
            if message.earlier or message.mark or not _is_shown(lines, at, end, last_own):
                message.earlier += quote
            else:
                message.own += lines[at:end]
        elif line and (mark := _mark_at(lines, at)):
            if not message.earlier:
                forwards = mark.forwards or last_own.endswith((":", "："))
                message.mark = mark._replace(forwards=forwards).below(message.mark)
            end = _next_text(lines, mark.end)
            if end < len(lines) and not _is_quoted(lines[end]) and not _mark_at(lines, end):
                # Only where the quote is set off can an answer below it be told from it.
                start, is_indented = end, mark.may_indent and lines[end].startswith(("    ", "\t"))
                end = _end_of_run(lines, end, None) if is_indented else len(lines)
                message.earlier += [x.lstrip() for x in lines[start:end]]
        else:
            message.own.append(line)
            last_own = line or last_own
        at = end
    return message


def _break_at_headers(line: str) -> str:
    if len(line) < 40 or ":" not in line or _is_quoted(line):
        return line
    if "@" in line and ADDRESS.search(line) and len(set(patterns.RUN_IN_HEADER.findall(line))) >= 3:
        return re.sub(patterns.RUN_IN_HEADER, "\n\\g<0>", line)
    if not _find_wrote(line):
        return line
    return _RUN_IN_ATTRIBUTION.sub(
        lambda found: f"\n{found[0]}\n" if _is_attribution(found[0], False) else found[0], line
    )


def _is_quoted(line: str) -> bool:
    return line.lstrip().startswith(_QUOTE_MARKS)


def _next_text(lines: list[str], at: int) -> int:
    while at < len(lines) and not lines[at].strip():
        at += 1
    return at


def _end_of_run(lines: list[str], at: int, marks: tuple[str, ...] | None) -> int:
    """Past the lines that start with a mark, or else are indented, and blank ones among them."""
    end = at
    for index in range(at, len(lines)):
        line = lines[index]
        if line.lstrip().startswith(marks) if marks else line[:1].isspace():
            end = index + 1
        elif line:
            break
    return end


def _is_shown(text: list[str], start: int, end: int, line_before: str) -> bool:
    """Whether `>` is a prompt, or sets off something that the sender wants to show."""
    if patterns.LEADS_IN.search(line_before[-100:]):
        return True
    lines = [line for line in text[start:end] if line.strip("> ")]
    after = _next_text(text, end)
    if line_before and after < len(text) and len(lines) <= _MAX_QUOTATION_LINES:
        is_amid_words = is_sentence(line_before[-200:]) and is_request(text[after][:200])
        if is_amid_words and not _mark_at(text, after):
            return True
    technical = sum(
        bool(patterns.PROGRAM_OUTPUT.search(line) or _CODE.search(line)) for line in lines
    )
    is_prose = any(
        line.endswith((".", "?", "!", ",")) or len(line.split()) > 6 or CJK.search(line)
        for line in lines
    )
    return 2 * technical >= len(lines) or not is_prose


def _mark_at(lines: list[str], at: int) -> Mark | None:
    if at >= len(lines) or not _may_be_mark(lines[at], "".join(lines[at + 1 : at + 2])):
        return None
    for end in (at + 1, at + 2):
        if _COMMENT_STAMP.fullmatch("\n".join(lines[at:end])):
            return Mark(end)
    return _headers(lines, at) or _separator(lines, at) or _attribution(lines, at)


def _may_be_mark(line: str, below: str) -> bool:
    if len(line) > _MAX_MARK_CHARS:
        return bool(_HEADER.match(line))
    if ":" in line or "：" in line or "@" in line or (line[-1] == ")" and ":" in below):
        return True
    name = bare(line) if len(line) <= _MAX_SEPARATOR_CHARS else None
    is_separator = name is not None and (line.lstrip()[0] in DECORATION or name in _SEPARATORS)
    return is_separator or bool(_DATE.search(line) or _ABOVE_THIS_LINE.search(name or ""))


def _headers_by_shape(lines: list[str], at: int) -> Mark | None:
    """In any language, Outlook gives the sender, the time, the recipients and the subject."""
    if at >= len(lines) or "@" not in lines[at] or "<" not in lines[at]:
        return None
    end = at + len([*takewhile(bool, map(_ANY_HEADER.match, lines[at : at + 6]))])
    if not at + 4 <= end < len(lines) or lines[end]:
        return None
    if not (_TIME.search(lines[at + 1]) and re.search(r"\d{4}", lines[at + 1])):
        return None
    subject = re.split("[:：]", lines[end - 1], maxsplit=1)[1]
    return Mark(end, subject=subject.strip(), is_reply=False)


def _separator(lines: list[str], at: int) -> Mark | None:
    line = lines[at].strip()
    if len(line) > _MAX_SEPARATOR_CHARS:
        return None
    name, is_set_off = bare(line), line[0] in DECORATION
    forwards = (is_set_off and name.startswith("forwarded by ")) or _SEPARATORS.get(name)
    if forwards is not None:
        if headers := _headers(lines, _next_text(lines, at + 1), is_announced=True):
            return headers._replace(forwards=forwards)
        return Mark(at + 1, forwards) if is_set_off or forwards else None
    if (
        _ABOVE_THIS_LINE.search(name)
        and any(verb in name for verb in phrases.REPLY)
        and (is_set_off or (len(name.split()) <= 8 and not is_personal(line)))
    ):
        return Mark(at + 1)
    # A rule, or a separator in a language that is not listed.
    is_ruled = line[:2] in ("--", "__") and line[-2:] in ("--", "__")
    return _headers(lines, _next_text(lines, at + 1)) if is_ruled else None


def _headers(lines: list[str], at: int, is_announced: bool = False) -> Mark | None:
    values: dict[str, str] = {}
    end, kind, is_outlook = at, None, False
    for index in range(at, min(at + _MAX_HEADER_LINES, len(lines))):
        line = lines[index]
        header = _HEADER.match(line)
        name = folded(header[1]) if header else ""
        if found := _HEADER_KINDS.get(name) or _HEADER_KINDS.get(name.replace(" ", "")):
            if found in values and found != "other":
                break
            assert header
            is_outlook = is_outlook or (kind == "from" and name in phrases.SENT)
            kind, end = found, index + 1
            values[kind] = header[2].strip()
        elif kind is None:
            break
        elif not line:
            if "subject" in values and "from" in values and "date" in values:
                break
        elif index == end and kind != "subject" and (not values[kind] or _continues_header(line)):
            values[kind] += line
            end += 1
        elif index == end and not values[kind] and not values.keys() >= {"from", "date", "to"}:
            values[kind], end = line, end + 1  # from a table, a cell a line
        else:
            break
    sender, recipient = values.get("from", ""), values.get("to", "")
    # A journey and a bank transfer have From, To and Date too, and a web form has From and Subject.
    is_mail = "date" in values and (
        is_outlook or "subject" in values or ADDRESS.search(f"{sender} {recipient}")
    )
    if "from" not in values or len(values) < 2 or not (is_mail or is_announced):
        return _headers_by_shape(lines, at)
    voice = -1 if patterns.DESK.search(sender) else int(bool(patterns.DESK.search(recipient)))
    return Mark(end, subject=values.get("subject", ""), is_reply=False, voice=voice)


def _continues_header(line: str) -> bool:
    return bool(ADDRESS.search(line)) and line.endswith((">", "]", ";", ",", ")"))


def _attribution(lines: list[str], at: int) -> Mark | None:
    """`On DATE, NAME wrote:`, which may be wrapped over three lines."""
    text = ""
    for end in range(at + 1, min(at + 3, len(lines)) + 1):
        line = lines[end - 1].strip()
        if text and (not line or _is_quoted(line) or _starts_attribution(line)):
            return None
        text = f"{text} {line}" if text else line
        if len(text) > _MAX_MARK_CHARS:
            return None
        if text.rstrip("*_ ").endswith((":", "：", "wrote", "--")):
            after = _next_text(lines, end)
            is_before_quote = after < len(lines) and _is_quoted(lines[after])
            mark = Mark(end, voice=-bool(patterns.DESK.search(text)), may_indent='" <' in text)
            return mark if _is_attribution(text, is_before_quote) else None
        if text.endswith((".", "!", "?")) and "<" not in text:
            return None
        if not (_starts_attribution(text) or ("@" in text and _WROTE.search(text))):
            return None
    return None


def _starts_attribution(line: str) -> bool:
    is_dated = _OPENS_WITH_DATE.match(line) or (_TIME.search(line) and not is_request(line))
    return bool(is_dated and _DATE.search(line))


def _is_attribution(text: str, is_before_quote: bool) -> bool:
    has_address = bool(ADDRESS.search(text))
    prose = " ".join(part for part in text.split() if "@" not in part)
    if patterns.PROGRAM_OUTPUT.search(text) or len(lower_case_words(prose)) > 10:
        return False
    has_date, has_time = bool(_DATE.search(text)), bool(_TIME.search(text))
    if not _WROTE.search(text):
        # In any language it has a date, and two of an address, a time and a quote below.
        if not has_date or is_request(prose) or patterns.SECOND_PERSON.search(prose):
            return False
        ends_with_address = has_address and text.rstrip(":： ").endswith((">", ")"))
        if ends_with_address and len(lower_case_words(prose)) <= 4:
            return True
        return (has_address and "<" in text) + has_time + is_before_quote >= 2
    if is_before_quote and (has_date or has_time or has_address or len(words(prose)) <= 5):
        return not re.search(r"\b(?:I|[Mm]y) (?!wrote)", prose)
    # "On 3 May 2026 at 9:14 your agent wrote:" is the sender's own account.
    if patterns.SECOND_PERSON.search(prose) or re.search(r"\b(?:I|[Mm]y|ich) ", prose):
        return False
    if has_address:
        return has_date or has_time or ">" in text
    return has_date and (has_time or bool(re.match(r"On \w+day, ", text)))


_MAX_NOTE_WORDS = 40
_VOICE_LINES, _VOICE_CHARS = 40, 600  # of the earlier message, that show who wrote it
_TOPIC = re.compile(rf"\b{any_of(phrases.TOPICS)}(?:s|e?d|ing|y|ies|ments?|ption|[cs]es?|\w?)\b")
_POINTER = re.compile(
    rf"(?<![a-z]){any_of(phrases.POINTERS)}(?![a-z])|\bbelow\b(?! (?:the|my|zero|\W?\d))"
)
_ANSWERS = re.compile(rf"(?<!your )(?<!quick )\b{any_of(phrases.ANSWERS)}")
_ANSWERS_WITHIN = re.compile(rf"{_ANSWERS.pattern}[^.?!]{{0,50}}?\b{any_of(phrases.WITHIN)}\b")
_REPLY_PREFIX = re.compile(rf"(?i){any_of(phrases.REPLY_PREFIXES)} ?:")
_SAY_NOTHING = phrases.NOTE_WORDS | phrases.THANKS_WORDS


def leaves_request_below(own: str, message: Message, is_reply: bool) -> bool:
    """Whether the words that are left cannot stand alone, so that the earlier message is read.

    A request may be about anything, so it is known by what is left without the words of a note.
    """
    own, mark = own[: 20 * _MAX_NOTE_WORDS], message.mark
    note, lines = folded(own), own.split("\n")
    found, trouble, topic = words(note), TROUBLE.search(note), _TOPIC.search(note)
    if _ANSWERS_WITHIN.search(note):
        return True
    if len(found) > _MAX_NOTE_WORDS or (len(note) > 60 and CJK.search(note)):
        return False
    earlier = split_message("\n".join(message.earlier[:_VOICE_LINES])[:_VOICE_CHARS]).own
    below = folded("\n".join(earlier)).replace("let me know", "")
    # A customer writes of "my order", and a company of "your order".
    customer = sum(word in phrases.FIRST_PERSON or word == "i" for word in words(below))
    company = sum(word in phrases.COMPANY_VOICE for word in words(below))
    voice = customer + bool(TROUBLE.search(below)) - company + (mark.voice if mark else 0)
    if _POINTER.search(note) and not (trouble and topic and voice < 0):
        return True
    matter = set(words(patterns.TITLED_NAME.sub("", own).lower())) - _SAY_NOTHING
    is_answered = company and len(matter) < 3 and patterns.ANSWERED.search(below)
    if not trouble and (is_answered or ("?" in below and _ANSWERS.search(note))):
        return True
    if found and found[0] in phrases.THANKS_WORDS and "?" not in note and len(found) < 8:
        return False
    is_signature = len(lines) > 1 and is_contact(own) and not any(map(is_sentence, lines))
    if is_signature or not (matter or topic):
        return True
    if not mark:  # so the sender may be showing what a program or a company said
        points_at_it = trouble or patterns.THAT.search(note)
        return not customer and bool(points_at_it and TROUBLE.search(below))
    is_own = is_personal(own) and bool(trouble or topic or len(matter) > 2)
    is_reply = is_reply or mark.is_reply
    is_desks_reply = mark.voice < 0 and (is_reply or _REPLY_PREFIX.match(mark.subject))
    if is_desks_reply or " ".join(found) in phrases.ACKNOWLEDGEMENTS:
        return False
    if patterns.LEAD_IN.search(note) and not (is_own and trouble and topic):
        return voice >= 0 or not (is_reply or is_own)
    if voice < 0 or mark.voice < 0 or is_reply:
        return voice > 0 and not (trouble or topic or is_own or len(matter) > 1)
    # Below a bare block of headers is another person's mail, unless the words above are a request.
    return not (trouble and (voice == 0 or (topic and is_own)))
