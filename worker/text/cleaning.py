"""Markup and quoted replies, taken out so that they don't use up the model's token limit."""

import re
import threading
from typing import Any

from lxml import etree

_BLOCK_NAMES = (
    "address|article|aside|blockquote|body|br|center|dd|div|dl|dt|footer|h1|h2|h3|h4|h5|h6|header|"
    "hr|html|li|main|nav|ol|p|pre|section|table|tbody|td|tfoot|th|thead|tr|ul"
)
_INLINE_NAMES = "a|b|code|em|font|i|o:p|s|small|span|strong|sub|sup|u"
_BLOCKS = frozenset(_BLOCK_NAMES.split("|"))
_UNSEEN = frozenset({"script", "style", "template", "title", "svg", "xml"})
_QUOTE_CLASSES = re.compile(r"gmail_quote|yahoo_quoted|moz-cite-prefix|freshdesk_quote")
_ELEMENTS = "|".join([_BLOCK_NAMES, _INLINE_NAMES, *_UNSEEN])
# An opening tag within a sentence is not enough: `if a <b and c> d` and `the <div> is empty`.
_LOOKS_LIKE_HTML = re.compile(
    rf"<(?:/(?:{_ELEMENTS}) ?>|br ?/?>|!doctype html|img [^<>]{{0,200}}src=)", re.IGNORECASE
)
_OPENS_AS_HTML = re.compile(r"\s*<(?:html|body|div|p)(?:>|\s+[\w-]+=)", re.IGNORECASE)
_CHUNK_BYTES = 1024
_MAX_OPEN_ELEMENTS = 256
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


def looks_like_html(text: str) -> bool:
    return bool(_LOOKS_LIKE_HTML.search(text) or _OPENS_AS_HTML.match(text))


def html_to_text(markup: str, *, mark_quotes: bool = False) -> str:
    """What a reader would see, a line for each block. `mark_quotes` puts `> ` before quotes."""
    parser, collector = _PER_THREAD.parser, _PER_THREAD.collector
    collector.begin(mark_quotes)
    data, start = markup.encode(), 0
    while start < len(data):
        end = data.find(b"<", start + _CHUNK_BYTES)
        end = len(data) if end < 0 else end
        parser.feed(data[start:end])
        # libxml2 searches all open elements for each stray closing tag: 15 s for one megabyte.
        if end == len(data) or collector.depth > _MAX_OPEN_ELEMENTS:
            parser.close()
        start = end
    return "\n".join(collector.lines)


def without_quotes(text: str) -> str:
    """The newest message of a thread. If there is nothing but the quote, that is the message."""
    newest = text
    if history := _HISTORY_STARTS.search(newest):
        newest = newest[: history.start()]
    if attribution := _ATTRIBUTION.search(newest):
        before, after = newest[: attribution.start()], newest[attribution.end() :]
        # Where the quote is marked, an answer may follow it.
        newest = before + after if after.lstrip().startswith(">") else before
    return _QUOTED_LINE.sub("", newest).strip() or text


def atlassian_to_text(document: dict[str, Any], *, mark_quotes: bool = False) -> str:
    """The text of an Atlassian Document Format tree, a line for each block."""
    lines: list[list[str]] = []
    waiting: list[tuple[Any, bool]] = [(document, False)]
    while waiting:
        node, quoted = waiting.pop()
        if not isinstance(node, dict):
            continue
        children, kind = node.get("content"), node.get("type")
        quoted = quoted or (mark_quotes and kind == "blockquote")
        if isinstance(children, list) or kind == "hardBreak" or not lines:
            lines.append(["> " if quoted else ""])
        attributes = node["attrs"] if isinstance(node.get("attrs"), dict) else {}
        shown = (node.get("text"), *map(attributes.get, ("text", "shortName", "title", "url")))
        lines[-1].append(next((text for text in shown if isinstance(text, str)), ""))
        if isinstance(children, list):
            waiting.extend((child, quoted) for child in reversed(children))
    return "\n".join("".join(line) for line in lines if any(line[1:]))


class _TextCollector:
    """An lxml parser target."""

    def begin(self, mark_quotes: bool) -> None:
        self.lines: list[str] = []
        self._mark_quotes = mark_quotes
        self._pieces: list[str] = []
        self._open: list[tuple[bool, bool]] = [(False, False)]  # unseen, quoted

    @property
    def depth(self) -> int:
        return len(self._open)

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag in _BLOCKS:
            self._end_line()
        unseen, quoted = self._open[-1]
        if self._mark_quotes and not quoted:
            quoted = tag == "blockquote" or bool(_QUOTE_CLASSES.search(attributes.get("class", "")))
        self._open.append((unseen or tag in _UNSEEN, quoted))

    def end(self, tag: str) -> None:
        if tag in _BLOCKS:
            self._end_line()
        if len(self._open) > 1:
            self._open.pop()

    def data(self, text: str) -> None:
        if not self._open[-1][0]:
            self._pieces.append(text)

    def close(self) -> None:
        self._end_line()
        del self._open[1:]

    def _end_line(self) -> None:
        if self._pieces and (line := _SPACES.sub(" ", "".join(self._pieces)).strip()):
            self.lines.append(f"> {line}" if self._open[-1][1] else line)
        self._pieces.clear()


class _PerThread(threading.local):
    """Making a parser costs more than parsing a ticket. With a target it builds no tree."""

    def __init__(self) -> None:
        self.collector = _TextCollector()
        target: Any = self.collector
        self.parser = etree.HTMLParser(target=target, encoding="utf-8", huge_tree=True)


_PER_THREAD = _PerThread()
