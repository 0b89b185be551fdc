"""Parses a model's Markdown into a tree that holds no HTML, no script and nothing that a browser would fetch."""

import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode

from poold.router.api.markdown.formulas import as_mathml, formula_in_a_line, formula_of_lines
from poold.wire.views import MarkdownBlock, MarkdownTree

_FOLLOWABLE = re.compile(r"https?://|mailto:", re.IGNORECASE)
_BREAK = re.compile(r"</?br */?>", re.IGNORECASE)
# Chinese and Japanese have no spaces, so their punctuation ends an address, and may be the end of bold text.
_WIDE_MARKS = "\\u3001-\\u3003\\u3008-\\u3011\\uff01\\uff08\\uff09\\uff0c\\uff1a\\uff1b\\uff1f"
_ADDRESS_END = re.compile(f"(?=[{_WIDE_MARKS}])")
_SPAN = re.compile(rf"<(su[bp])>([^<\n]{{1,200}})</\1>|\*\*([^*\n]{{1,200}}[{_WIDE_MARKS}])\*\*")
_DEEPEST = 40


def _break_tag(state: StateInline, silent: bool) -> bool:
    """It is the only way to break a line in a table's cell."""
    found = _BREAK.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = found.end()
    return True


def _span(state: StateInline, silent: bool) -> bool:
    found = _SPAN.match(state.src, state.pos, state.posMax)
    # After an odd number of them, these stars end bold text.
    if not found or (found[3] and state.src.count("**", 0, state.pos) % 2):
        return False
    if not silent:
        tag, most = found[1] or "strong", state.posMax
        state.push("span_open", tag, 1)
        state.pos, state.posMax = found.span(2 if found[1] else 3)
        state.md.inline.tokenize(state)
        state.push("span_close", tag, -1)
        state.posMax = most
    state.pos = found.end()
    return True


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "linkify": True}).enable(["table", "strikethrough", "linkify"])
    assert parser.linkify
    # "main.py" and "README.md" would be addresses in Paraguay and Moldova.
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})
    parser.linkify.add("www.", {"validate": re.compile(r"^[\w-]+\.[\w./?=&%#~+-]*[\w/]", re.ASCII)})
    parser.inline.ruler.before("emphasis", "span", _span)
    parser.inline.ruler.push("break_tag", _break_tag)
    parser.inline.ruler.before("escape", "formula", formula_in_a_line)
    parser.block.ruler.before("fence", "formula", formula_of_lines, {"alt": ["paragraph"]})
    return parser


_PARSER = _parser()


def parse(text: str) -> MarkdownTree:
    blocks = SyntaxTreeNode(_PARSER.parse(text)).children
    return MarkdownTree(tuple(MarkdownBlock(line=(each.map or [0])[0], node=_node(each, 0)) for each in blocks))


def _node(node: SyntaxTreeNode, depth: int) -> Any:
    children = [_node(each, depth + 1) for each in node.children] if depth < _DEEPEST else ["…"]
    match node.type:
        case "text" | "text_special":
            return node.content
        case "softbreak" | "hardbreak":
            return ["br", {}, []]
        case "formula":
            return as_mathml(node.content, node.info, _DEEPEST)
        case "code_inline":
            return ["code", {}, [node.content]]
        case "fence" | "code_block":
            return ["pre", {"language": node.info.strip().partition(" ")[0]}, [node.content]]
        case "link" if node.markup == "linkify":
            written, *rest = _ADDRESS_END.split(children[0], 1)
            address = _PARSER.normalizeLink(f"https://{written}" if written.lower().startswith("www.") else written)
            link = ["a", {"href": address}, [written]] if _FOLLOWABLE.match(address) else ["span", {}, [written]]
            return ["span", {}, [link, *rest]] if rest else link
        case "link" | "image":
            # An image becomes a link, so that it is fetched only if its reader asks.
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            text = ["image: ", *(children or [address])] if node.type == "image" else children
            return ["a", {"href": address}, text] if _FOLLOWABLE.match(address) else ["span", {}, text]
        case "ordered_list":
            return ["ol", {"start": node.attrs.get("start", 1)}, children]
        case "th" | "td":
            return [node.tag, {"align": str(node.attrs.get("style", "")).removeprefix("text-align:")}, children]
    return ["span" if node.hidden or not node.tag else node.tag, {}, children]
