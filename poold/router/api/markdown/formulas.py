"""Finds the TeX formulas in Markdown, and turns them into MathML, which browsers set by themselves."""

import html
import re
from itertools import takewhile
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_LONGEST = 2000
_IN_A_LINE = re.compile(
    rf"""
      \\\( (?P<round> (?:(?!\\\()[^`]){{1,{_LONGEST}}}? ) \\\)
    # "\[1\]" is a reference with escaped brackets.
    | \\\[ (?! \w[\w ,.-]* \\\] ) (?P<square> (?:(?!(?<!\\)\\\[)[^`]){{1,{_LONGEST}}}? ) \\\]
    | \$\$ (?P<dollars> [^$`]{{1,{_LONGEST}}} ) \$\$
    # "$5 or $6" and "$HOME/$USER" are no formulas.
    | (?<!\w) \$ (?!\s) (?P<dollar> [^$`\n]{{1,{_LONGEST}}} ) (?<![\s\\]) \$ (?![\w({{])
    """,
    re.VERBOSE | re.ASCII,
)
# Dollar signs stand in prose too, where they have words between them and no command.
_PROSE = re.compile(r"[^\\]*? [^\W\d_]{3,}[,.]? [^\\]*")
_OPENER = re.compile(r"\\\[(?!\w)|\$\$|\\begin\{(equation|align)\*?}")
_MOST_LINES = 60
# A few definitions that use each other expand without bound.
_DEFINITION = re.compile(r"\\(def|let|(re)?new\w+|Declare\w+)\b")
_LAYOUT = re.compile("accent|columnalign|display|displaystyle|linethickness|mathvariant|notation|stretchy|width")


def formula_in_a_line(state: StateInline, silent: bool) -> bool:
    found = _IN_A_LINE.match(state.src, state.pos, state.posMax)
    if not found or _PROSE.fullmatch(found["dollar"] or found["dollars"] or ""):
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.content = found[str(found.lastgroup)]
        token.info = "block" if found.lastgroup in ("square", "dollars") else "inline"
    state.pos = found.end()
    return True


def formula_of_lines(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Its lines may begin with "-" or "=", which would otherwise make a list or a heading."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    if not (opener := _OPENER.match(line(first))):
        return False
    closer = opener[0].replace("[", "]").replace("begin", "end")
    if closer in (rest := line(first)[opener.end() :]) or _PROSE.fullmatch(f"{rest[:_LONGEST]} "):
        return False
    later = takewhile(lambda number: "`" not in line(number), range(first + 1, min(end, first + _MOST_LINES)))
    last = next((number for number in later if closer in line(number)), None)
    if not (last and line(last).endswith(closer)):
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        written = "\n".join(map(line, range(first, last + 1)))
        token.content = written if opener[1] == "align" else written[opener.end() : -len(closer)].strip()
        token.info = "block"
        token.map = [first, last + 1]
        state.line = last + 1
    return True


def as_mathml(tex: str, display: str, deepest: int) -> list[Any]:
    """What cannot be set is shown as it was written."""
    as_written = ["code", {}, [tex]]
    if len(tex) > _LONGEST or _DEFINITION.search(tex):
        return as_written
    try:
        # The converter knows these rows of equations only under their other name.
        return _node(convert_to_element(tex.replace("{aligned}", "{align*}"), display=display), deepest)
    except Exception:  # The converter's errors have no common base.
        return as_written


def _node(element: Element, deepest: int) -> list[Any]:
    if deepest < 0:
        raise RecursionError
    text = [html.unescape(element.text)] if element.text else []
    layout = {name: value for name, value in element.attrib.items() if _LAYOUT.fullmatch(name)}
    return [element.tag, layout, [*text, *(_node(each, deepest - 1) for each in element)]]
