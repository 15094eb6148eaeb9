"""Markdown as a tree, of which the page makes elements. HTML stays text, and nothing is loaded."""

import re
import unicodedata
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode

MAX_CHARACTERS = 100_000
"""A longer text is shown as it is."""

Node = str | dict[str, Any]
"""Text, or an element's `tag` and `children`, with an `href`, `title`, `value`, `align` or `info` where it has one."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(re.match(r"https?://|mailto:", url, re.IGNORECASE))

    def normalizeLink(self, url: str) -> str:
        return url  # the browser encodes it

    def normalizeLinkText(self, link: str) -> str:
        return link  # decoded, it could pass for another address


_BETWEEN_OPERANDS = re.compile(r"(?<=[^\W_]|[)\]%])\*+(?=[^\W_]|[(\[])")


def _product(state: StateInline, silent: bool) -> bool:
    """The asterisks in `2*3*4` and `(a+b)*c*(d+e)` are text, though CommonMark takes them for emphasis."""
    if not (found := _BETWEEN_OPERANDS.match(state.src, state.pos, state.posMax)):
        return False
    # Chinese and Japanese have no spaces to put around what is bold.
    neighbours = state.src[state.pos - 1], state.src[found.end()]
    if found[0] == "**" and any(unicodedata.east_asian_width(each) == "W" for each in neighbours):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


# An image becomes a link. A reference's line would vanish, and an entity is HTML.
_parser = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"])
_parser.disable(["image", "reference", "entity"])
_parser.inline.ruler.before("emphasis", "product", _product)


def parse(text: str) -> list[Node] | None:
    """None if the text is better shown as it is: it is very long, or the parser has dropped a part of it."""
    if len(text) > MAX_CHARACTERS:
        return None
    try:
        nodes = _children(SyntaxTreeNode(_parser.parse(text)))
        # It drops a row's cells past those of the heading, and what is nested very deep.
        return nodes if sum(map(_weight, nodes)) >= _weight(text) else None
    except RecursionError:
        return None


def _children(parent: SyntaxTreeNode) -> list[Node]:
    return [node for child in parent.children for node in _convert(child)]


def _convert(node: SyntaxTreeNode) -> list[Node]:
    match node.type:
        case "text":
            return [node.content] if node.content else []
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "inline":
            return _children(node)
        case "code_inline":
            return [{"tag": "code", "children": [node.content]}]
        case "fence" | "code_block":
            return [{"tag": "pre", "children": [node.content.removesuffix("\n")], "info": node.info.strip()}]
    element: dict[str, Any] = {"tag": node.tag, "children": _children(node)}
    if node.type == "link":
        element |= node.attrs
    elif node.type == "list_item" and node.info:
        element["value"] = node.info  # the number as written, which may be an amount or a year
    elif style := node.attrs.get("style"):
        element["align"] = str(style).removeprefix("text-align:")
    return [element]


def _weight(node: Node) -> int:
    """How many letters and digits it shows."""
    if isinstance(node, str):
        return sum(map(str.isalnum, node))
    shown = [node.get(name, "") for name in ("href", "title", "value", "info")]
    return sum(map(_weight, shown + node["children"]))
