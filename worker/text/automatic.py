"""Messages that ask nothing: bounces, automatic replies, and a customer's bare thanks.

A person who writes about a bounce, forwards one or pastes one is not automatic, and nor is a form
that a machine relays. So the machine's words must come first, and nobody may ask anything.
"""

import re
from bisect import bisect
from collections.abc import Iterable, Sequence
from email.parser import HeaderParser
from functools import lru_cache
from itertools import accumulate
from typing import Any

from ahocorasick_rs import BytesAhoCorasick, Implementation

from worker.core.records import Cleaning
from worker.text.email.notices import without_external_tag, without_notices
from worker.text.email.rules import EmailRules
from worker.text.wording import any_of, folded, patterns, phrases, words

_HEADER_FIELD = re.compile(r"(?:\w*[-_]?message[-_]?|e?mail_?|raw_?)?headers?", re.IGNORECASE)
_SENDER_FIELD = re.compile(r"(?:(?:from|sender|requester)[ _]?)?(?:e?mail|address)?|via", re.I)
_REPLY_HEADERS = ("x-autoreply", "x-autorespond", "x-autoresponder", "x-failed-recipients")
_RAW_MAIL = re.compile(r"(?:From .*\n)?(?:[\w-]++:.*+\n(?:[ \t].*+\n)*+){3}")
_PREAMBLE = re.compile(
    rf"\W*+(?:{any_of(phrases.GREETINGS)}\b[^,.!:\n]{{0,40}}[,.!:\n]\W*+)?"
    r"(?:(?:many )?(?:thank|vielen dank|danke|merci|gracias|grazie|obrigad|bedankt)"
    r"[^.!,\n]{0,80}[.!,\n]\W*+)?(?:message from .{0,60}\n\W*+)?",
    re.IGNORECASE,
)
_PASSED_ON = re.compile(rf"\W*+{any_of(phrases.FORWARD_PREFIXES)} ?[:：]")

_find_cues = BytesAhoCorasick(
    map(str.encode, phrases.AUTOMATIC_CUES), implementation=Implementation.DFA
).find_matches_as_indexes
_NAME_CHARS, _OPENING_CHARS, _READ_CHARS, _HTML_CHARS = 40, 320, 4000, 30_000
_visible = EmailRules(Cleaning()).visible

_KNOWN = [*phrases.ACKNOWLEDGEMENTS, *phrases.GREETINGS, *phrases.SIGN_OFFS]
_PHRASE = any_of(" ".join(words(known)) + " " for known in [*_KNOWN, *phrases.THANKS_WORDS])
_ONLY_COURTESY = re.compile(f"{_PHRASE}*+")
_ADDRESS = re.compile(r"\S+@\S+")
_MAX_REPLY_CHARS = 200
_RULES = EmailRules(Cleaning(drop_quotes=True))


def says_nothing_new(reply: str) -> bool:
    """Whether it is automatic, or only greets, thanks or agrees. A number makes no request."""
    if find_automatic([{}], [[reply]]):
        return True
    own = _RULES.clean(reply.encode(errors="replace").decode())
    if len(own) > _MAX_REPLY_CHARS or "?" in own or "？" in own:
        return False
    own = _ADDRESS.sub("", own)
    return any(
        _ONLY_COURTESY.fullmatch("".join(f"{word} " for word in words(folded(text))))
        for text in (own, patterns.NAME_THANKED.sub(r"\1", own))
    )


def find_automatic(documents: Sequence[dict[str, Any]], fields: Sequence[list[str]]) -> list[int]:
    """The places of such tickets. `fields` has a column of uncleaned text each, subjects first."""
    suspects: set[int] = set()
    for column in filter(any, fields):
        openings = [text[: _HTML_CHARS if "<" in text else _OPENING_CHARS] for text in column]
        suspects.update(_places_with_cues(openings))
    names: set[str] = set().union(*documents)
    for wrapper in names & {"ticket", "payload"}:  # of Zendesk's API and Gmail's
        documents = [d[wrapper] if type(d.get(wrapper)) is dict else d for d in documents]
        names = set().union(*documents)
    names = {name for name in names if len(name) < _NAME_CHARS and _is_about_the_mail(name)}
    for name in names:
        found = [f"{name}={document[name]}" if name in document else "" for document in documents]
        suspects.update(_places_with_cues(found))
    return [
        place
        for place in sorted(suspects)
        if _is_automatic(_headers(documents[place], names), [column[place] for column in fields])
    ]


def _places_with_cues(texts: list[str]) -> Iterable[int]:
    """All the cues in one pass over a chunk, where a regular expression would try each in turn."""
    encoded = [text.encode("utf-8", "replace") for text in texts]
    cues = _find_cues(b"\n".join(encoded).lower())
    ends = list(accumulate(len(text) + 1 for text in encoded)) if cues else []
    return (bisect(ends, start) for _, start, _ in cues)


@lru_cache(maxsize=1024)
def _is_about_the_mail(name: str) -> bool:
    is_header = name.lower().replace("_", "-") in ("auto-submitted", *_REPLY_HEADERS)
    return is_header or bool(_HEADER_FIELD.fullmatch(name) or _SENDER_FIELD.fullmatch(name))


def _headers(document: dict[str, Any], names: set[str]) -> dict[str, str]:
    """From an object, a list of pairs or of `name` and `value`, or a block of text."""
    pairs: list[Any] = []
    for name in sorted(names & document.keys()):
        found = document[name]
        if not _HEADER_FIELD.fullmatch(name):
            pairs.append(("from" if _SENDER_FIELD.fullmatch(name) else name, found))
        elif isinstance(found, str):
            pairs += HeaderParser().parsestr(found).items()
        elif isinstance(found, dict):
            pairs += found.items()
        elif isinstance(found, list):
            pairs += (
                [item[key] for key in sorted(item)] if isinstance(item, dict) else item
                for item in found
            )
    return _by_name(pair for pair in pairs if isinstance(pair, list | tuple) and len(pair) == 2)


def _by_name(pairs: Iterable[Any]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in pairs:
        if value:
            name = str(name).lower().replace("_", "-")
            headers[name] = headers.get(name, "") + str(value).lower()
    return headers


def _is_automatic(headers: dict[str, str], texts: list[str]) -> bool:
    texts = [text[:_HTML_CHARS].encode("utf-8", "replace").decode() for text in texts if text]
    subject, body = texts[0] if texts[1:] else "", "\n".join(texts[1:] or texts)
    if _RAW_MAIL.match(body):
        mail = HeaderParser().parsestr(body)
        headers = _by_name(mail.items()) | headers
        subject, body = subject or str(mail["subject"] or ""), str(mail.get_payload())
    return _has_automatic_headers(headers) or _has_automatic_wording(subject, body)


def _has_automatic_headers(headers: dict[str, str]) -> bool:
    # RFC 3834. A form or an alert is `auto-generated` too, but answers no message.
    submitted = headers.get("auto-submitted", "")
    is_an_answer = "in-reply-to" in headers and "reply-to" not in headers
    return (
        "auto-replied" in submitted
        or ("auto-generated" in submitted and is_an_answer)
        or any(headers.get(name, "no") not in ("no", "false") for name in _REPLY_HEADERS)
        or "auto_reply" in headers.get("precedence", "")
        or "multipart/report" in headers.get("content-type", "")
        or "mailer-daemon" in headers.get("from", "")
        or headers.get("return-path", "").strip() in ("<>", "<mailer-daemon>")
    )


def _has_automatic_wording(subject: str, body: str) -> bool:
    body = without_external_tag(_visible(body if "<" in body else body[:_READ_CHARS]))[:_READ_CHARS]
    subject = folded(without_external_tag(_visible(subject[:_OPENING_CHARS])))
    if not subject:  # it may be the first line
        first = folded(body.partition("\n")[0])
        if found := patterns.REPLY_SUBJECT.match(first):
            subject, body = first, body[found.end() :]
        elif patterns.BOUNCE_SUBJECT.match(first) and not patterns.BOUNCE_OPENING.match(first):
            subject, body = first, body.partition("\n")[2]
    if _PASSED_ON.match(subject):
        return False
    if _is_machine_made(subject, body):
        return True
    # Taking a gateway's banner off is slow, so it waits for a sign that one hides something.
    plain = folded(body[: 3 * _OPENING_CHARS])
    is_hidden = "sender" in plain[:_OPENING_CHARS] or "outside" in plain[:_OPENING_CHARS]
    return is_hidden and _is_machine_made(subject, without_notices(body))


def _is_machine_made(subject: str, body: str) -> bool:
    preamble = _PREAMBLE.match(body)
    body = body[preamble.end() if preamble else 0 :]
    opening = folded(body[:_OPENING_CHARS])
    if patterns.BOUNCE_SUBJECT.match(subject) or patterns.BOUNCE_OPENING.match(opening):
        report = folded(patterns.ORIGINAL.split(body, maxsplit=1)[0])
        if patterns.PERSON.search(report) or report.endswith("?"):
            return False
        has_details = bool(patterns.MAIL_DETAILS.search(body.lower()))
        if patterns.BOUNCE_OPENING.match(opening):
            return has_details or bool(patterns.BOUNCE_SUBJECT.match(subject))
        return has_details and not patterns.ASKS.search(report[:_OPENING_CHARS])
    away = patterns.AWAY.search(f" {opening}", 0, 140)
    if patterns.REPLY_SUBJECT.match(subject):
        return bool(away) or not patterns.ASKS.search(opening)
    if not patterns.SAYS_SO.match(opening):
        if not away or ". " in opening[: away.start()]:
            return False
        is_notice = patterns.AWAY_SUBJECT.fullmatch(subject)
        is_only_a_date = patterns.ONLY_A_DATE.fullmatch(opening, away.end() - 1)
        if not (is_notice or is_only_a_date or patterns.FOR_THE_SENDER.search(opening)):
            return False
    return not patterns.ASKS.search(opening)
