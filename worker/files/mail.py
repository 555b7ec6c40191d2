"""A saved mail or a mailbox, as one record for each message."""

import codecs
import email
import hashlib
import re
from collections.abc import Iterable, Iterator
from email.parser import BytesHeaderParser
from itertools import chain

from worker.core.records import Record
from worker.messages import jsonvalue
from worker.messages.jsonvalue import MAX_ID_BYTES
from worker.text.email.mime import body_of, headers_of

SUFFIXES = (".eml", ".mbox", ".mbx")
ENVELOPE = ("from", "to", "date")
# With a time or only an address, since not every program escapes a sentence that starts "From".
_SEPARATOR = re.compile(rb"From (\S* +(\w{3},? [\w ]+ |[\d-]{10}[ T])\d\d?:\d\d|[^\s@]+@\S+\s*$)")
_LINE_END = re.compile(r"(?<==)[ \t]+\r?\n|\r\n?")  # a relay may pad quoted-printable
_ESCAPED_FROM = re.compile(rb">+From ")
# Those that tell a bounce or an automatic reply from a person's mail.
_KEPT_HEADERS = re.compile(r"from|return-path|precedence|content-type|x-failed-.*|.*auto.*", re.I)


def is_mail(start: bytes) -> bool:
    """A report may open with `From:` and `To:` too, but gives dates there."""
    headers = BytesHeaderParser().parsebytes(start.removeprefix(codecs.BOM_UTF8).lstrip())
    has_sender = "@" in str(headers.get("From", "")) and len(headers) > 1
    return has_sender or any(name in headers for name in ("Message-ID", "Return-Path"))


def records(lines: Iterable[str]) -> Iterator[Record]:
    """`lines` are in Latin-1, which keeps each byte."""
    raw = (_LINE_END.sub("\n", line).encode("latin-1") for line in lines)
    for number, data in enumerate(filter(bytes.strip, _messages(raw)), 1):
        message = email.message_from_bytes(data)
        headers = headers_of(message)
        named = {name.lower(): value for name, value in headers.items()}
        ticket_id = named.get("message-id", "")
        if not ticket_id.strip("<>") or len(ticket_id.encode()) > MAX_ID_BYTES:
            ticket_id = hashlib.sha256(data.strip()).hexdigest()[:32]
        ticket = {
            "id": ticket_id,
            "subject": named.get("subject"),
            "text": body_of(message),
            **{name: named.get(name) for name in ENVELOPE},
            "headers": {name: headers[name] for name in filter(_KEPT_HEADERS.fullmatch, headers)},
        }
        yield Record.numbered(number, jsonvalue.dump(ticket))


def _messages(lines: Iterator[bytes]) -> Iterator[bytes]:
    """The `mailbox` module cannot read a pipe, and cuts a mail at any line that starts "From "."""
    first = next(filter(bytes.strip, lines), b"").removeprefix(codecs.BOM_UTF8)
    if not first.startswith(b"From "):
        yield b"".join(chain([first], lines))
        return
    held: list[bytes] = []
    for line in lines:
        if _SEPARATOR.match(line):
            yield b"".join(held)
            held = []
        else:
            held.append(line[1:] if _ESCAPED_FROM.match(line) else line)
    yield b"".join(held)
