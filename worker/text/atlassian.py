"""Jira's rich text."""

from typing import Any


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
