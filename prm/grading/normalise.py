"""Rewrites the many ways of typing one answer as plain LaTeX, and takes off its unit."""

import re

_SYMBOLS = str.maketrans({
    "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": "*", "·": "*", "⋅": "*",
    "÷": "/", "π": r"\pi ", "θ": r"\theta ", "∞": r"\infty ", "√": r"\sqrt ", "∛": r"\sqrt[3] ",
    "±": r"\pm ", "≤": "<=", "≥": ">=", "≠": r"\ne ", "\N{UNION}": r"\cup ", "∈": r"\in ",
    "°": r"^\circ ", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "~": " ",
    "⅓": r"\frac{1}{3}", "⅔": r"\frac{2}{3}", "€": r"\$", "£": r"\$", "∅": r"\emptyset ",
    "\N{FULLWIDTH COMMA}": ",", "ℝ": r"\mathbb{R}",  # noqa: RUF001
})  # fmt: skip
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_WORD_END = "(?![a-zA-Z])"
_ARGUMENT = r"\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w)"
_TEXT = r"\\text\{([^{}]*)\}"


def _add_braces(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (f"[{_SUPERSCRIPTS}]+",
         lambda m: "^{" + m[0].translate(str.maketrans(_SUPERSCRIPTS, "0123456789-")) + "}"),
        (r"^\*\*(.*)\*\*\.?$", r"\1"),
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"(\\\\)|\\[()\[\]!]|(?<!\\)\$", lambda m: m[1] or ""),
        (r"(\\\\)|\\[,;: ]|\\q?quad|\s+", lambda m: m[1] or " "),
        (rf"\\(?:left|right|[bB]igg?[lr]?|displaystyle){_WORD_END}\.?", ""),
        (rf"\\[dtc](frac|binom){_WORD_END}", r"\\\1"),
        (r"(?<=\d) +\\mathrm\s*\{\s*([mgsh])\s*\}", r" \\text{\1}"),
        (r"\\(?:mathrm|mathbf|mathit|boldsymbol)\s*\{\s*([a-z]|[^a-z{}]*)\s*\}", r" \1"),
        (r"\\(?:text(?:bf|it|rm|normal|sf)?|mbox|mathrm|mathbf)\s*\{", r"\\text{"),
        (rf"\\(?:cdot|times|ast){_WORD_END}", "*"),
        (rf"\\div{_WORD_END}", "/"),
        (r"\*\*", "^"),
        (rf"\\le(?:q|qslant)?{_WORD_END}", "<="),
        (rf"\\ge(?:q|qslant)?{_WORD_END}", ">="),
        (rf"\\lt{_WORD_END}", "<"),
        (rf"\\gt{_WORD_END}", ">"),
        (rf"\\neq{_WORD_END}", r"\\ne"),
        (rf"\\varnothing{_WORD_END}|\\\{{\s*\\\}}", r"\\emptyset"),
        (r"\^\s*\{\s*\\circ\s*\}|\\degree", r"^\\circ"),
        (r"\\mathbb\s*\{?R\}?|(?:\\text\{)?[aA]ll real numbers\}?", r"(-\\infty,\\infty)"),
        (rf"(?<![a-zA-Z\\])(?:inf|infinity|oo){_WORD_END}", r"\\infty"),
        (rf"(?<![a-zA-Z\\])(pi|sqrt|sin|cos|tan|log|ln){_WORD_END}", r"\\\1"),
        (r"\\sqrt(\[\d+\])?\s*(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+(?:\.\d+)?|[a-z]|\\pi))",
         lambda m: rf"\sqrt{m[1] or ''}{{{m[2] or m[3]}}}"),
        (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
        (rf"\\(frac|binom){_ARGUMENT}{_ARGUMENT}",
         lambda m: rf"\{m[1]}{_add_braces(m[2])}{_add_braces(m[3])}"),
        (r"\\(overline|bar) ?(\d)", r"\\\1{\2}"),
        (r"(?<=\d) ?x ?(?=10\^)", "*"),
        (r"\^\s*(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"\\text\{\s*,?\s*(and|or)\s*\}", r" \1 "),
        (r"(?<![.\\])(?<![ap]\.m)\.\s*$", ""),
    ]
]  # fmt: skip

UNFAMILIAR = "?"  # Ends a unit that is neither a known measure nor a plural noun.
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9,
           "trillion": 10**12}  # fmt: skip
_UNIT_NAMES = {
    "cm": "centimeter centimetre", "mm": "millimeter millimetre", "km": "kilometer kilometre",
    "m": "meter metre", "in": "inch inche", "ft": "foot feet", "yd": "yard", "mi": "mile",
    "kg": "kilogram", "g": "gram", "lb": "pound", "oz": "ounce", "ml": "milliliter millilitre",
    "l": "liter litre", "sec": "second s", "min": "minute", "hr": "hour h", "deg": "degree",
    "$": "dollar usd euro", "%": "percent", "2": "square sq squared", "3": "cubic cu cubed",
    "per": "/", "mi per hr": "mph", "rad": "radian", "people": "person", "child": "children",
    **dict.fromkeys(["unit", "cent", "day", "week", "month", "year", "point", "way"], ""),
}  # fmt: skip
_UNITS = {name: unit for unit, names in _UNIT_NAMES.items() for name in [unit, *names.split()]}
# After a number these change its meaning, so they are no unit.
_NOT_UNIT = re.compile(
    "and|or|not|no|nor|but|if|than|less|more|least|most|plus|minus|over|divided|is|was|of|to|out"
    "|half|halves|(third|quarter|ten)s?|(?!month|length|width|path)[a-z]+ths?|factorial|root"
    "|am|pm|i|e|pi|base|negative|below|above|repeating|bc|maybe|wrong|incorrect"
    f"|({'|'.join(_SCALES)})s?"
)
_UNIT_SUFFIX = re.compile(
    r"(?<=[\d})]|(?<=\\p)i)\s*((?:(?:\\text\{[a-zA-Z ./]+\}|\^\\circ|\\?%)(?:\^\{[23]\})?[ /]*)+"
    r"|(?:(?<= )[a-zA-Z][a-z]{2,}|cm|mm|km|kg|ft|ml|lb|oz|(?<= )(?:sq|in))(?:[ /][a-z]+)*"
    r"(?:\^\{[23]\})?)$"
)


def normalise_answer(answer: str) -> str:
    text = answer.strip().translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    whole = re.fullmatch(_TEXT, text := text.strip())
    return whole[1].strip() if whole else text


def split_unit(text: str) -> tuple[str, str]:
    """Splits `36 \\text{ cm}^2` into its number and a standard spelling of its unit."""
    if text.startswith(("\\$", "-\\$")):
        number, unit = split_unit(text.replace("\\$", "", 1).strip())
        return (text, "") if unit in ("cent", "k", "m", "b", "%") else (number, "$")
    suffix = _UNIT_SUFFIX.search(text)
    if suffix is None:
        return text, ""
    number = text[: suffix.start()]
    unit = suffix[1].replace("\\text", "").replace("^\\circ", " deg ").replace(".", "").lower()
    words = re.findall(r"[a-z]+|[23%/]", unit)
    if words and words[0] in _SCALES:
        number = f"({number})*{_SCALES[words.pop(0)]}"
    in_radians = "deg" in words and re.search(r"\\(sin|cos|tan|cot|sec|csc|pi)", number)
    if in_radians or words[:1] in (["squared"], ["cubed"]) or any(map(_NOT_UNIT.fullmatch, words)):
        return text, ""
    singular = [word.removesuffix("s") if len(word) > 2 else word for word in words]
    names = " ".join(_UNITS.get(word, word) for word in singular).split()
    familiar = all(
        one in _UNITS or one != word for one, word in zip(singular[-1:], words[-1:], strict=True)
    )
    names.sort(key=str.isdigit)  # `square cm` is `cm^2`.
    return number, " ".join(names) + ("" if familiar else UNFAMILIAR)


def normalise_words(text: str) -> str:
    """The last resort: an answer that is not understood equals only its own spelling."""
    text = re.sub(_TEXT, r"\1", text)
    text = re.sub(r"(?i)\b([ap])\.?m\b\.?", lambda m: f"{m[1].lower()}m", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(" +", " ", text.strip()))
