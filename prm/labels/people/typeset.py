"""Text with LaTeX, as a tree of strings and MathML nodes. The page never parses markup."""

import functools
import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

Node = str | dict[str, Any]

_ELEMENTS = re.compile(
    "math|m(i|n|o|text|space|row|style|padded|phantom|enclose|frac|sqrt|root"
    "|sub|sup|subsup|under|over|underover|table|tr|td)"
)
# Nothing that links, styles or colours, and no value large enough to push text out of sight.
_ATTRIBUTES = re.compile(
    "display|displaystyle|mathvariant|stretchy|fence|form|accent|movablelimits|linethickness"
    "|columnalign|notation|width|minsize|maxsize"
)
_VALUE = re.compile(r"[a-z]+|\d(\.\d+)?(em|pt)?")
_MATHS = re.compile(
    r"""\[asy\].*?\[/asy\] | \\\$
    | \$\$(?P<block>.+?)\$\$ | \\\[(?P<bracket>.+?)\\\] | \\\((?P<inline>.+?)\\\)
    | (?P<environment>\\begin\{(?P<name>[a-z]+\*?)\}.+?\\end\{(?P=name)\})
    # Prices, as in "$5 and $6" or "$5, so $x$", are not maths.
    | \$(?!\d[^$\\^=]*[a-z,.]\s\$)(?P<dollar>(?:\\.|[^$\\])+)\$(?!\d)""",
    re.DOTALL | re.VERBOSE,
)
_MACRO = re.compile(r"\\(def|let|(re)?new(command|environment))\b")  # These can expand for ever.
_MAX_FORMULA = 4_000


@functools.lru_cache(maxsize=4096)
def typeset_text(text: str) -> list[Node]:
    """Splits text into plain strings and formulas. What cannot be converted stays as written."""
    nodes: list[Node] = []
    at = 0
    for match in _MATHS.finditer(text):
        before, at = text[at : match.start()], match.end()
        nodes += [before, "$" if match[0] == r"\$" else _convert_formula(match)]
    return [node for node in [*nodes, text[at:]] if node]


def _convert_formula(match: re.Match[str]) -> Node:
    kind = match.lastgroup
    if kind is None or len(match[0]) > _MAX_FORMULA or _MACRO.search(match[0]):
        return match[0]
    latex = re.sub(r"(?<!\\)%", r"\\%", match[kind])  # A comment would swallow the line.
    latex = re.sub(r"(\\(?:begin|end))\{(?:aligned|align|eqnarray)\*?\}", r"\1{align*}", latex)
    latex = re.sub(r"\\not\s*=", r"\\neq ", latex)
    display = "inline" if kind in ("inline", "dollar") else "block"
    try:
        return _rebuild_element(convert_to_element(latex, display=display))
    except Exception:  # The converter's errors share no base class.
        return match[0]


def _rebuild_element(element: Element) -> Node:
    if element.tag == "mover" and element[-1].text == "&#x02015;":
        # Chromium does not stretch this bar, and 0.123 with a bar over only the 2 misleads.
        base = _rebuild_element(element[0])
        return {"tag": "menclose", "attributes": {"notation": "top"}, "children": [base]}
    # The converter leaves character references in its text.
    text = re.sub(r"&#x[0-9A-Fa-f]+;", lambda m: html.unescape(m[0]), element.text or "")
    return {
        "tag": element.tag if _ELEMENTS.fullmatch(element.tag) else "mrow",
        "attributes": {
            name: value
            for name, value in element.attrib.items()
            if _ATTRIBUTES.fullmatch(name) and _VALUE.fullmatch(value)
        },
        "children": ([text] if text else []) + [_rebuild_element(child) for child in element],
    }
