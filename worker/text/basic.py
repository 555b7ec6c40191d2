"""The rule set `basic`, and the HTML parser that `email-1` shares.

Stored models depend on the exact output of both, so it never changes.
"""

import re
import threading
from typing import Any

from lxml import etree

from worker.core.records import Cleaning

_BLOCK_NAMES = (
    "address|article|aside|blockquote|body|br|center|dd|div|dl|dt|footer|h1|h2|h3|h4|h5|h6|header|"
    "hr|html|li|main|nav|ol|p|pre|section|table|tbody|td|tfoot|th|thead|tr|ul"
)
_INLINE_NAMES = "a|b|code|em|font|i|o:p|s|small|span|strong|sub|sup|u"
BLOCKS = frozenset(_BLOCK_NAMES.split("|"))
INLINE = frozenset(_INLINE_NAMES.split("|"))
UNSEEN = frozenset({"script", "style", "template", "title", "svg", "xml"})
_CHUNK_BYTES = 1024
_MAX_OPEN_ELEMENTS = 256
_THREAD = threading.local()

_QUOTE_CLASSES = re.compile(r"gmail_quote|yahoo_quoted|moz-cite-prefix|freshdesk_quote")
_ELEMENTS = "|".join(sorted(BLOCKS | INLINE | UNSEEN))
# An opening tag within a sentence is not enough: `if a <b and c> d` and `the <div> is empty`.
_LOOKS_LIKE_HTML = re.compile(
    rf"<(?:/(?:{_ELEMENTS}) ?>|br ?/?>|!doctype html|img [^<>]{{0,200}}src=)", re.IGNORECASE
)
_OPENS_AS_HTML = re.compile(r"\s*<(?:html|body|div|p)(?:>|\s+[\w-]+=)", re.IGNORECASE)
_SPACES = re.compile(r"[\s\u200b\u200c\u034f\ufeff]+")

_HISTORY_STARTS = re.compile(
    r"^[ \t]{0,8}(?:"
    r"-{2,20} ?(?:Original Message|Ursprüngliche Nachricht|Message d'origine|Mensaje original) ?--"
    r"|(?:From|Von|De) ?: .{1,200}\n(?:Sent|Date|Gesendet|Envoyé|Enviado(?: el)?) ?: "
    r"|##- Please type your reply above this line -##"
    r")",
    re.MULTILINE | re.IGNORECASE,
)
# Mail clients put a date in this line and may wrap it. A customer's own "On Monday you wrote:"
# has no clock time or year.
_ATTRIBUTION = re.compile(
    r"^(?:On|Am|Le|El) (?=.{0,60}(?:\d:\d\d|\d{4})).{1,200}?"
    r"(?:\s?(?:wrote|a écrit|escribió)|\n.{0,120}wrote| schrieb .{1,120}) ?:[ \t\r]*$",
    re.MULTILINE,
)
_QUOTED_LINE = re.compile(r"^[ \t]{0,8}>.*\n?", re.MULTILINE)


def parse_html(markup: str, collector: Any, **options: bool) -> str:
    """The `lines` that an lxml parser target collects. It lists the elements that are `open`."""
    # Making a parser costs more than parsing a ticket, so each thread keeps its own. One that
    # raises is not put back, since nothing of this ticket may reach the next.
    idle = vars(_THREAD)
    parser = idle.pop(collector, None)
    parser = parser or etree.HTMLParser(target=collector(), encoding="utf-8", huge_tree=True)
    parser.target.begin(**options)
    data, start = markup.encode(), 0
    while start < len(data):
        end = data.find(b"<", start + _CHUNK_BYTES)
        end = len(data) if end < 0 else end
        parser.feed(data[start:end])
        # libxml2 searches all open elements for each stray closing tag: 15 s a megabyte.
        if end == len(data) or len(parser.target.open) > _MAX_OPEN_ELEMENTS:
            parser.close()
        start = end
    idle[collector] = parser
    return "\n".join(parser.target.lines)


class BasicRules:
    def __init__(self, cleaning: Cleaning) -> None:
        self._html = cleaning.html
        self._drop_quotes = cleaning.drop_quotes

    def clean(self, text: str, subject: str = "", is_plain: bool = False) -> str:
        if self._html and "<" in text and not is_plain and _looks_like_html(text):
            text = parse_html(text, _TextCollector, mark_quotes=self._drop_quotes)
        return _without_quotes(text) if self._drop_quotes else text

    visible = clean


def _looks_like_html(text: str) -> bool:
    return bool(_LOOKS_LIKE_HTML.search(text) or _OPENS_AS_HTML.match(text))


def _without_quotes(text: str) -> str:
    """The newest message of a thread. If there is nothing but the quote, that is the message."""
    newest = text
    if history := _HISTORY_STARTS.search(newest):
        newest = newest[: history.start()]
    if attribution := _ATTRIBUTION.search(newest):
        before, after = newest[: attribution.start()], newest[attribution.end() :]
        # Where the quote is marked, an answer may follow it.
        newest = before + after if after.lstrip().startswith(">") else before
    return _QUOTED_LINE.sub("", newest).strip() or text


class _TextCollector:
    """What a reader would see, a line for each block."""

    def begin(self, mark_quotes: bool) -> None:
        self.lines: list[str] = []
        self._mark_quotes = mark_quotes
        self._pieces: list[str] = []
        self.open: list[tuple[bool, bool]] = [(False, False)]  # unseen, quoted

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag in BLOCKS:
            self._end_line()
        unseen, quoted = self.open[-1]
        if self._mark_quotes and not quoted:
            quoted = tag == "blockquote" or bool(_QUOTE_CLASSES.search(attributes.get("class", "")))
        self.open.append((unseen or tag in UNSEEN, quoted))

    def end(self, tag: str) -> None:
        if tag in BLOCKS:
            self._end_line()
        if len(self.open) > 1:
            self.open.pop()

    def data(self, text: str) -> None:
        if not self.open[-1][0]:
            self._pieces.append(text)

    def close(self) -> None:
        self._end_line()
        del self.open[1:]

    def _end_line(self) -> None:
        if self._pieces and (line := _SPACES.sub(" ", "".join(self._pieces)).strip()):
            self.lines.append(f"> {line}" if self.open[-1][1] else line)
        self._pieces.clear()
