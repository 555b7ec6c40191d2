"""Which tickets the rules look at, and in which order they apply."""

import re

from worker.core.records import Cleaning
from worker.text.email import mime, thread
from worker.text.email.courtesies import without_courtesies
from worker.text.email.html import html_to_text
from worker.text.email.lines import DECORATION
from worker.text.email.notices import without_external_tag, without_machine_text, without_notices
from worker.text.wording import HEADERS, any_of, phrases

_MAX_MESSAGES = 5  # of forwards within forwards
_END_CHARS = 12_000  # where greetings, signatures and footers are sought in a longer message
# No rule drops it. No text holds it, since U+FEFF is taken out first.
_IN_PLACE_OF_MIDDLE = "I \ufeff" + " wrote" * 40 + "."
_INVISIBLE = re.compile(r"[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\u061c\u034f\ufeff]")
# The first prefix counts, whatever tags a gateway has put before it.
_FIRST_PREFIX = re.compile(
    rf"(?:\b({any_of(phrases.FORWARD_PREFIXES)})|^(i)|\b{any_of(phrases.REPLY_PREFIXES)})"
    r" ?[:：]|\((fwd)\)",
    re.IGNORECASE,
)
_SHOWN_HEADERS = ("From", "Date", "To", "Subject")
_BLANK_LINES = re.compile(r"\n\n\n+")  # a search skips ahead to a literal start, but not to \n{3}
_SUBJECT_PREFIXES = re.compile(
    rf"(?:{any_of(phrases.FORWARD_PREFIXES + phrases.REPLY_PREFIXES)} ?[:：] *+){{1,9}}",
    re.IGNORECASE,
)
_find_domain = re.compile(r"@[\w-]++\.\w").search
_find_label = re.compile(r":(?://|(?<=wrote:)|(?<=ref:)|(?<=-Type:))").search
_find_time = re.compile(r":\d\d\b").search
_find_cjk = re.compile(r"[\u3000-\ud7af\uff00-\uffef]").search
_SHORT_LINE_CHARS = 100
_NOTICE_STARTS = phrases.NOTICE_STARTS + phrases.NOTICE_OPENINGS + phrases.THIS_MESSAGE
_BANNER_STARTS = phrases.HEADINGS + phrases.EXTERNAL
_ANY_LINE_STARTS = phrases.MARKS + phrases.PLEASANTRIES + _NOTICE_STARTS + _BANNER_STARTS
_COURTESIES = phrases.GREETINGS + phrases.SIGN_OFFS + phrases.SENT_FROM + phrases.CONTACT_LABELS
_FROM = tuple(name + colon for name in HEADERS["from"] for colon in (":", " :", "\xa0:", ":*"))
_SHORT_LINE_STARTS = _ANY_LINE_STARTS + _COURTESIES + _FROM + phrases.REPLY_LINE_STARTS + ("*",)
_match_any_line = re.compile(any_of(_ANY_LINE_STARTS)).match
_match_short_line = re.compile(any_of(_SHORT_LINE_STARTS)).match


class EmailRules:
    def __init__(self, cleaning: Cleaning) -> None:
        self._html = cleaning.html
        self._drop_quotes = cleaning.drop_quotes

    def clean(self, text: str, subject: str = "", is_plain: bool = False) -> str:
        """The sender's words. There may be none."""
        if not may_have_marks(text):
            return text
        raw_subject, text = self._subject_and_body(text, is_plain)
        subject = mime.with_words_decoded(subject[:300])
        text = without_external_tag(without_machine_text(text))
        if "\n" not in text:
            text = _without_prefixes(text)
        text = _newest_words(text, raw_subject or subject) if self._drop_quotes else _words(text)
        if raw_subject not in subject:
            text = f"{_without_prefixes(without_external_tag(raw_subject))}\n{text}".strip()
        return _BLANK_LINES.sub("\n\n", text)

    def visible(self, text: str, subject: str = "", is_plain: bool = False) -> str:
        """All that a reader would see."""
        return "\n".join(filter(None, self._subject_and_body(text, is_plain)))

    def _subject_and_body(self, text: str, is_plain: bool) -> tuple[str, str]:
        """Only a raw mail has a subject within its text."""
        before, mail = mime.find_raw_mail(text)
        if not mail or not (body := mime.body_of(mail)):
            return "", self._shown(mime.with_stray_encodings_decoded(text), is_plain)
        headers = {name.title(): value for name, value in mime.headers_of(mail).items()}
        # The parser leaves each byte there that is not ASCII as a surrogate.
        epilogue = (mail.epilogue or "").encode(errors="surrogateescape").decode()
        body = f"{self._shown(body, False)}\n{epilogue}".rstrip()
        if not before:
            return headers.get("Subject", ""), body
        block = "\n".join(f"{name}: {headers.get(name, '-')}" for name in _SHOWN_HEADERS)
        return "", f"{self._shown(before, is_plain)}\n\n{block}\n\n{body}"

    def _shown(self, text: str, is_plain: bool) -> str:
        if self._html and "<" in text and not is_plain:
            text = html_to_text(text, mark_quotes=self._drop_quotes)
        if not text.isascii():
            text = _INVISIBLE.sub("", text).replace("\xa0", " ").replace("\u202f", " ")
        return "\n".join(map(str.rstrip, text.splitlines())).strip("\n")


def may_have_marks(text: str) -> bool:
    """Lets most tickets skip the rules. It runs on every one, so it has to be cheap.

    A search for one character is several times faster than for a word, so it goes first.
    """
    if "<" in text or ("@" in text and _find_domain(text)):
        return True
    if ":" in text and (_find_label(text) or _SUBJECT_PREFIXES.match(text)):
        return True
    if ("=" in text or "+" in text) and (
        mime.with_stray_encodings_decoded(text) != text or max(map(len, text.split())) >= 60
    ):
        return True
    size = len(text)
    if size > 60 and (
        " " not in text[-50:]
        or " " not in text[size // 2 - 25 : size // 2 + 25]
        or "onfidential" in text[-600:]
        or "egards," in text[-200:]
    ):
        return True
    if "\n" in text or "\r" in text:
        return any(map(_may_be_mark, filter(None, text.splitlines())))
    end = text[-44:]
    if text[:1] in "[*" or "Sent from" in end or "Get Outlook" in end or text[:3] == "EXT":
        return True
    return not text.isascii() and bool(_find_cjk(text[:12] + end[-4:]))


def _may_be_mark(line: str) -> bool:
    start, match = line[:48].lstrip().lower(), _match_any_line
    if len(line) <= _SHORT_LINE_CHARS:
        if line[-1] in ":," or line.istitle() or (":" in line and _find_time(line)):
            return True
        match = _match_short_line
    if not start.isascii():
        start = start.replace("’", "'")
        if _find_cjk(start):
            return True
    return bool(match(start))


def _newest_words(text: str, subject: str) -> str:
    """With those of the earlier message, as long as the newer one leaves the request to it."""
    found = []
    for remaining in reversed(range(_MAX_MESSAGES)):
        message = thread.split_message(text)
        own = _words("\n".join(message.own))
        found.append(own)
        mark = message.mark or thread.Mark(0)
        if not message.earlier and not mark.subject:
            break
        prefix = _FIRST_PREFIX.search(subject)
        is_passed_on = mark.forwards or (prefix and any(prefix.groups()))
        if not is_passed_on and not thread.leaves_request_below(own, message, bool(prefix)):
            break
        subject = mark.subject
        found.append(_without_prefixes(subject))
        text = "\n".join(message.earlier)
        if not remaining:
            found.append(text)
    return "\n".join(filter(None, found))


def _without_prefixes(subject: str) -> str:
    prefixes = _SUBJECT_PREFIXES.match(subject)
    return without_external_tag(subject[prefixes.end() :]) if prefixes else subject


def _words(text: str) -> str:
    if len(text) > 3 * _END_CHARS:  # which could take the rules seconds
        start = text.find("\n", _END_CHARS, _END_CHARS + 1000) + 1 or _END_CHARS
        end = text.find("\n", -_END_CHARS, 1000 - _END_CHARS) + 1 or -_END_CHARS
        ends = _words(f"{text[:start]}\n{_IN_PLACE_OF_MIDDLE}\n{text[end:]}")
        return ends.replace(_IN_PLACE_OF_MIDDLE, text[start:end])
    lines = without_courtesies(without_notices(without_external_tag(text))).split("\n")
    while lines and not lines[-1].strip(DECORATION):
        lines.pop()
    return "\n".join(lines)
