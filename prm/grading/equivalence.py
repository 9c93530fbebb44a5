"""Decides whether two final answers are the same, by reducing each to a key.

Keys make votes cheap: a pool's answers are grouped without comparing every pair.
"""

import contextvars
import functools
import itertools
import os
import re
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from prm.grading import algebra, quick
from prm.grading.extraction import extract_answer
from prm.grading.normalise import UNFAMILIAR, normalise_answer, normalise_words, split_unit

MAX_CHARACTERS = 1000
MAX_DEPTH = 16

_BRACKET = r"(?P<open>[({\[]|\\langle|\\begin)|(?P<close>[)}\]]|\\rangle|\\end)"
_NAME = re.compile(
    r"(?:\\angle )?(?:[a-zA-Z]|[A-Z]{2,3}|\\(?!pi|infty)[a-z]+)(?:_\{?\w+\}?)?(?:\^\{-1\})?"
    r"(?:\((?:[a-z]|-?\d+)\))?|\\text\{[A-Za-z ]+\}|\( ?[a-z](?: ?, ?[a-z])+ ?\)"
)
_MATRIX = re.compile(r"\\begin\{([pb]matrix|matrix)\}(.*)\\end\{\1\}")
_ARRAY = re.compile(r"[(\[] ?\\begin\{array\} ?\{[lcr ]*\}(.*)\\end\{array\} ?[)\]]")
_WORDS = re.compile(r"(?=.*[a-zA-Z]{3})[a-zA-Z][a-zA-Z .'-]*|[A-Z][a-z]?|\([A-Za-z]\)|no|NO")
_NUMBER_FORMS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\log_(\d)", r"\\log_{\1}"),
        (r"^-?\d{1,3}(?: \d{3})+$", lambda m: m[0].replace(" ", "")),
        (r"(?<![\d.^_/])(\d+)(?: *\\frac\{(\d+)\}\{(\d+)\}| +(\d+)/(\d+))",
         lambda m: f"({m[1]}+{m[2] or m[4]}/{m[3] or m[5]})"),
        (r"(\d*\.(\d*))\\(?:overline|bar)\{(\d+)\}",
         lambda m: f"({m[1]}0+{m[3]}/{'9' * len(m[3])}{'0' * len(m[2])})"),
        (r"^(-?[\d.]+)(?!(?<=^[2-9])e[+-][12]$)[eE]([+-]?\d+)$", r"\1*10^{\2}"),
    ]
]  # fmt: skip
_quick_only = contextvars.ContextVar("quick_only", default=False)
_threads = functools.cache(ThreadPoolExecutor)
os.register_at_fork(after_in_child=_threads.cache_clear)  # A child inherits no threads.


class Answer(NamedTuple):
    key: Any
    unit: str = ""  # A unit or a variable's name may be left out, but not changed.
    name: str = ""
    also: Any = None  # A shorter form that is accepted for it: 2x for y = 2x.


def _split_top_level(text: str, separator: str) -> list[str]:
    """Splits outside brackets. The separators stay, at the odd places."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(f"{_BRACKET}|{separator}", text):
        depth += bool(match["open"]) - bool(match["close"])
        if depth == 0 and not (match["open"] or match["close"]):
            parts += [text[start : match.start()].strip(), match[0].strip()]
            start = match.end()
    return [*parts, text[start:].strip()]


def _list_bracket_depths(text: str) -> list[int]:
    return list(itertools.accumulate(1 if m["open"] else -1 for m in re.finditer(_BRACKET, text)))


def _parse_expression(latex: str, up_to_scale: bool = False) -> Any:
    if infinity := re.fullmatch(r"([+-]?) ?\\infty", latex):
        return "infinity", infinity[1] == "-"
    if based := re.fullmatch(r"\(?(-?[\dA-F.]+)\)?_\{? ?(\d+) ?\}?", latex):
        return "base", based[1], based[2]
    rewritten, found = latex, None
    for pattern, replacement in _NUMBER_FORMS:
        rewritten = pattern.sub(replacement, rewritten)  # type: ignore[call-overload]
    # The parser would take times and ratios for divisions, and words for products.
    unreadable = r"[:=<>,'\"%]|\\text|\\approx|\\ne|\\triangle|\d \d|!!|(?<![\\a-zA-Z])[a-zA-Z]{4}"
    if not re.search(unreadable, rewritten):
        try:
            found = quick.compute_signature(rewritten, up_to_scale)
        except quick.NotQuickError, IndexError:
            if _quick_only.get():
                raise quick.NotQuickError from None
            found = algebra.compute_signature(rewritten, up_to_scale)
        except ArithmeticError, ValueError, RecursionError:
            pass
    return ("value", found) if found else ("text", normalise_words(latex))


def _is_constant(key: Any) -> bool:
    return key[0] != "value" or len(key[1]) == 1


def _parse_equation(sides: list[str]) -> Answer | None:
    name = sides[0].replace(" ", "") if _NAME.fullmatch(sides[0]) else ""
    values = [_parse_item(side) for side in sides[bool(name) :]]
    if len({value.key for value in values}) == 1 and _is_constant(values[-1].key):
        return values[-1]._replace(name=name)
    if len(sides) > 2:
        return None
    if name.endswith(")"):
        return values[-1]._replace(name=name)
    key = _parse_expression(f"({sides[0]})-({sides[1]})", up_to_scale=True)
    if key[0] == "value" and _is_constant(key):
        return None
    return Answer(("equation", key), also=values[-1].key if name else None)


def _parse_inequality(parts: list[str]) -> Answer | None:
    """Bounds on one variable become the interval that they describe."""
    if all(sign.startswith(">") for sign in parts[1::2]):
        parts = [part.replace(">", "<") for part in reversed(parts)]
    sides, signs = parts[::2], parts[1::2]
    named = [bool(_NAME.fullmatch(side)) for side in sides]
    if named == [True, False]:
        sides, signs = ["-\\infty", *sides], ["<", *signs]
    elif named == [False, True]:
        sides, signs = [*sides, "\\infty"], [*signs, "<"]
    elif named != [False, True, False]:
        return Answer(("inequality", *signs, *(_parse_item(side).key for side in sides)))
    if not set(signs) <= {"<", "<="}:
        return None
    brackets = "(["[signs[0] == "<="] + ")]"[signs[1] == "<="]
    return Answer((brackets, _parse_item(sides[0]).key, _parse_item(sides[2]).key), name=sides[1])


def _parse_bracketed(text: str) -> Answer | None:
    if matrix := _MATRIX.fullmatch(text) or _ARRAY.fullmatch(text):
        rows = [row for row in _split_top_level(matrix.groups()[-1], r"\\\\")[::2] if row]
        cells = tuple(
            tuple(_parse_item(cell).key for cell in _split_top_level(row, "&")[::2]) for row in rows
        )
        is_column = all(len(row) == 1 for row in cells)
        return Answer(("matrix", cells), also=("()", *sum(cells, ())) if is_column else None)
    outer = re.fullmatch(r"(\\?\{|[(\[]|\\langle)(.*?)(\\?\}|[)\]]|\\rangle)", text)
    if outer is None or 0 in _list_bracket_depths(text)[:-1]:
        return None
    if outer[1].endswith("{"):
        return _parse_list(outer[2].strip(), thousands=False)
    items = _split_top_level(outer[2], ",")[::2]
    if len(items) < 2:
        return None
    brackets = "()" if outer[1] == "\\langle" else outer[1] + outer[3]
    values = [_parse_item(item) for item in items]
    if all(value.name for value in values):
        values.sort(key=lambda value: value.name)
    return _combine_items(brackets, values, ordered=True)


def _parse_item(text: str) -> Answer:
    if not text.isascii() or not text:
        return Answer(("text", normalise_words(text).casefold()))
    found = None
    if len(parts := _split_top_level(text, r"\\in(?![a-z])")) == 3 and _NAME.fullmatch(parts[0]):
        found = _parse_item(parts[2])._replace(name=parts[0])
    elif len(parts := _split_top_level(text, r"[<>]=?")) > 1:
        found = _parse_inequality(parts)
    elif len(parts := _split_top_level(text, "=")) > 1:
        found = _parse_equation(parts[::2])
    elif len(parts := _split_top_level(text, r"\\cup|(?<=[)\]]) ?U ?(?=[(\[])")) > 1:
        found = _combine_items("union", [_parse_item(part) for part in parts[::2]])
    elif _WORDS.fullmatch(words := re.sub(r"\\text\{ ?([^{}]*?) ?\}", r"\1", text)):
        found = Answer(("text", words.strip("().").replace(" ", "").casefold()))
    else:
        found = _parse_bracketed(text)
    if found:
        return found
    number, unit = split_unit(text)
    return Answer(_parse_expression(number), unit)


def _combine_items(kind: str, items: list[Answer], ordered: bool = False) -> Answer:
    items = items if ordered else sorted(items, key=lambda item: repr(item.key))
    units, names = [item.unit for item in items], {item.name for item in items}
    unit = ",".join(units) if all(units) else ""
    return Answer(
        (kind, *(item.key for item in items)), unit, names.pop() if len(names) == 1 else ""
    )


def _expand_plus_minus(text: str) -> list[str]:
    if not 0 < len(re.findall(r"\\(?:pm|mp)(?![a-z])", text)) <= 3:
        return [text]
    if "\\mp" in text:
        return [text.replace("\\pm", a).replace("\\mp", b) for a, b in ("+-", "-+")]
    return [each for sign in "+-" for each in _expand_plus_minus(text.replace("\\pm", sign, 1))]


def _parse_list(text: str, thousands: bool = True) -> Answer:
    """Items without brackets are unordered."""
    grouped = r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])"
    if thousands and not re.search(r"[(\[]|\\\{", text):
        text = re.sub(grouped, lambda m: m[0].replace(",", ""), text)
    parts = _split_top_level(text, r"[,;]? +(?:and|or) +|[,;]")
    items = [_parse_item(each.strip()) for part in parts[::2] for each in _expand_plus_minus(part)]
    names = [item.name for item in items]
    if len(items) == 1:
        return items[0]
    if all(names) and len(set(names)) == len(names) and not any("_" in name for name in names):
        named = _combine_items("()", sorted(items, key=lambda item: item.name), ordered=True)
        return named._replace(name=f"({','.join(sorted(names))})")
    is_union = set(parts[1::2]) <= {"or", ", or"} and "<" in text.replace(">", "<")
    return _combine_items("union" if is_union else "list", items)


@functools.lru_cache(maxsize=2**18)
def _parse_short(answer: str) -> Answer:
    text = normalise_answer((extract_answer(answer) or answer) if "\\boxed" in answer else answer)
    if max(_list_bracket_depths(text), default=0) > MAX_DEPTH:
        return Answer(("text", normalise_words(text)))
    return _parse_list(text)


def _parse_answer(answer: str) -> Answer:
    return _parse_short(answer) if len(answer) <= MAX_CHARACTERS else Answer(("long", answer))


def get_answer_key(answer: str) -> Any:
    """What an answer votes for: its value, without its unit or its variable's name."""
    parsed = _parse_answer(answer)
    return parsed.also or parsed.key


def is_equivalent(reference: str, answer: str) -> bool:
    if reference == answer:
        return bool(reference.strip())
    one, other = _parse_answer(reference), _parse_answer(answer)
    if any(a and b and a != b for a, b in [(one.unit, other.unit), (one.name, other.name)]):
        return False
    if other.unit.endswith(UNFAMILIAR) and not one.unit:
        return False  # Only the reference is trusted to end in nothing but a unit.
    same = one.key in (other.key, other.also) or other.key == one.also
    return same and one.key != ("text", "")


def parse_ahead(answers: Iterable[str | None]) -> list[Future[Answer]]:
    """Parses these answers ahead of their use. Those that need algebra go on in the background."""
    slow = []
    token = _quick_only.set(True)
    try:
        for answer in set(filter(None, answers)):
            try:
                _parse_answer(answer)
            except quick.NotQuickError:
                slow.append(answer)
    finally:
        _quick_only.reset(token)
    # A few answers do not repay starting more workers.
    threads = _threads(algebra.WORKERS if len(slow) > 100 else 1)
    return [threads.submit(_parse_answer, answer) for answer in slow]


def wait_for_parsing(parsing: list[Future[Answer]]) -> None:
    try:
        for future in parsing:
            future.result()
    finally:
        for future in parsing:
            future.cancel()  # After Ctrl-C, the process would wait for them.
