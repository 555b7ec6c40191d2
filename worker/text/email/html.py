"""What a reader would see of an HTML mail, with `>` before the lines that it quotes."""

import re
from typing import NamedTuple

from worker.text.basic import BLOCKS, INLINE, UNSEEN, parse_html

_TAG = re.compile(r"""<(?:(/?)([a-zA-Z][\w:-]*+)(?:[\s/](?:"[^"]*+"|[^<>])*+)?>|(!--|[!?]))?""")
_OPENS_AS_DOCUMENT = re.compile(
    r"[\s\ufeff]*+<(?:!doctype html|\?xml[^<>]*+>\s*+<(?:!doctype )?html|!--"
    r"|(?:html|head|body|meta|style|div|p|table|span|font|center|blockquote|h\d|ul|ol)[\s>])",
    re.IGNORECASE,
)
_CODE = re.compile(r"(```.*?```|`[^`\n]++`)", re.DOTALL)
_VOID = frozenset({"br", "hr", "img"})
_SWALLOW_TEXT = UNSEEN | {"textarea", "iframe", "noembed", "noframes", "xmp", "plaintext"}
_PARAGRAPHS = frozenset({"p", "table", "hr", "blockquote", "ul", "ol", "pre"})
_QUOTE_CLASS = re.compile(r"yahoo_quoted|(?:freshdesk|protonmail|zd_comment)_quote|zmail_extra")
_SIGNATURE = re.compile(r"signature", re.IGNORECASE)
_HIDDEN_STYLE = re.compile(
    r";(?:display:none|visibility:hidden|opacity:0(?:\.0+)?[;!]|(?:left|text-indent):-\d{4})"
)
_NO_ROOM = re.compile(r";(?:max-)?(?:height|width):[01](?:px)?[;!]")
_FONT_SIZE = re.compile(r";font-size:(?:(0[a-z%]{0,3}|1p[xt])[;!])?")
_CSS_BRACE = re.compile(r"([^{}]*+)([{}]|\Z)")
_MAX_QUOTE_DEPTH = 5


def html_to_text(text: str, *, mark_quotes: bool) -> str:
    """Text that only mentions tags comes back as it is."""
    is_document = bool(_OPENS_AS_DOCUMENT.match(text))
    # In Markdown, every second part is code.
    parts = [text] if is_document or "`" not in text else _CODE.split(text)
    tags = {(end, name.lower()) for part in parts[::2] for end, name, _ in _TAG.findall(part)}
    names = {name for _, name in tags}
    paired = {name for end, name in tags if end and ("", name) in tags}
    if is_document:
        elements = names - (_SWALLOW_TEXT - paired)
    elif paired & (BLOCKS | INLINE) or names & {"br", "img"}:
        elements = paired | (names & (_VOID | {"p", "li"}))
    else:
        return text
    last_comment_end = text.rfind("-->")

    def escape_unless_markup(tag: re.Match[str]) -> str:
        if tag[2]:
            is_markup = tag[2].lower() in elements
        elif tag[3] == "!--":
            is_markup = tag.start() < last_comment_end
        else:
            is_markup = bool(tag[3]) and is_document
        return tag[0] if is_markup else tag[0].replace("<", "&lt;")

    parts[::2] = [_TAG.sub(escape_unless_markup, part) for part in parts[::2]]
    parts[1::2] = [part.replace("<", "&lt;") for part in parts[1::2]]
    # Plain text with a few tags in it still has its own line breaks.
    options = {"mark_quotes": mark_quotes, "keeps_lines": not is_document and "br" not in names}
    return parse_html("".join(parts), _TextCollector, **options).strip()


class _Context(NamedTuple):
    hidden: bool = False
    too_small: bool = False  # apart from `hidden`, because an inner element may set a size again
    keeps_lines: bool = False
    quote_depth: int = 0


class _TextCollector:
    def begin(self, mark_quotes: bool, keeps_lines: bool) -> None:
        self.lines: list[str] = []
        self._mark_quotes = mark_quotes
        self._pieces: list[str] = []
        self.open = [_Context(keeps_lines=keeps_lines)]
        self._style_sheet: list[str] | None = None
        self._hidden_selectors = {".preheader"}

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        context = self.open[-1]
        if tag == "style":
            self._style_sheet = []
        if tag in UNSEEN:
            context = context._replace(hidden=True)
        elif not context.hidden and (attributes or tag in ("pre", "blockquote")):
            context = self._within(context, tag, attributes)
        if tag in BLOCKS and not context.hidden:
            self._end_line(even_if_empty=tag == "br")
            if attributes and _SIGNATURE.search(
                attributes.get("class", "") + attributes.get("id", "")
            ):
                self._pieces.append("--")
                self._end_line()
        self.open.append(context)

    def end(self, tag: str) -> None:
        if tag == "style" and self._style_sheet is not None:
            self._hidden_selectors |= _hidden_selectors("".join(self._style_sheet))
            self._style_sheet = None
        if tag in BLOCKS and not self.open[-1].hidden:
            self._end_line()
            if tag in _PARAGRAPHS:
                self._end_line(even_if_empty=True)
        if len(self.open) > 1:
            self.open.pop()

    def data(self, text: str) -> None:
        context = self.open[-1]
        if self._style_sheet is not None:
            self._style_sheet.append(text)
        elif not context.hidden and not context.too_small:
            *whole_lines, rest = text.split("\n") if context.keeps_lines else (text,)
            for line in whole_lines:
                self._pieces.append(line)
                self._end_line(even_if_empty=True)
            self._pieces.append(rest)

    def close(self) -> None:
        self._end_line()
        del self.open[1:]

    def _within(self, outer: _Context, tag: str, attributes: dict[str, str]) -> _Context:
        style, classes = _declarations(attributes.get("style", "")), attributes.get("class", "")
        selectors = [f"#{attributes.get('id')}", *(f".{name}" for name in classes.split())]
        hidden = "hidden" in attributes or _hides(style)
        if ";display:" not in style:
            hidden = hidden or not self._hidden_selectors.isdisjoint(selectors)
        size = _FONT_SIZE.search(style)
        # Editors also use a block quote with no border to indent.
        quotes = ";border:none" not in style or "border-left" in style or "type" in attributes
        quotes = quotes if tag == "blockquote" else bool(_QUOTE_CLASS.search(classes))
        return _Context(
            hidden and tag not in ("html", "body"),
            bool(size[1]) if size else outer.too_small,
            outer.keeps_lines or tag == "pre" or ";white-space:pre" in style,
            min(outer.quote_depth + (quotes and self._mark_quotes), _MAX_QUOTE_DEPTH),
        )

    def _end_line(self, even_if_empty: bool = False) -> None:
        line = " ".join("".join(self._pieces).split())
        self._pieces.clear()
        if line:
            self.lines.append("> " * self.open[-1].quote_depth + line)
        elif even_if_empty and self.lines and self.lines[-1]:
            self.lines.append("")


def _declarations(style: str) -> str:
    return f";{''.join(style.lower().split())};"


def _hides(style: str) -> bool:
    is_clipped = ";overflow:hidden" in style and _NO_ROOM.search(style)
    return bool(is_clipped or _HIDDEN_STYLE.search(style))


def _hidden_selectors(style_sheet: str) -> set[str]:
    """Those that hide on every screen: not within `@media`, nor shown again there."""
    hidden: set[str] = set()
    shown: set[str] = set()
    open_rules: list[str] = []
    for text, brace in _CSS_BRACE.findall(style_sheet.replace("<!--", "")):
        if brace == "{":
            open_rules.append(text)
        elif open_rules:
            selectors, style = map(str.strip, open_rules.pop().split(",")), _declarations(text)
            if not _hides(style):
                shown.update(selectors if ";display:" in style else ())
            elif not open_rules:
                hidden.update(selectors)
    return hidden - shown
