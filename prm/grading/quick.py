"""The quick path: arithmetic, roots and plain uses of functions, which make up most answers."""

import re
from fractions import Fraction

from prm.grading import numbers
from prm.grading.numbers import Value

_TOKEN = re.compile(r"\d+\.?\d*|\.\d+|\\[a-zA-Z]+|\S")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_ENDS_A_PRODUCT = {"+", "-", "", *_CLOSERS.values()}
_MINUS_ONE = Fraction(-1)
_GREEK_VARIABLES = ("\\theta", "\\alpha")
_GREEK = ("\\pi", *_GREEK_VARIABLES)
_PLAIN_VARIABLES = {*"abcknstuvwxyzABC", *_GREEK}  # The parser has other uses for d and e.
_FUNCTIONS = {f"\\{name}": name for name in numbers.TRIGONOMETRIC} | {"\\ln": "log"}
_FUNCTIONS |= {f"\\arc{name}": f"a{name}" for name in ("sin", "cos", "tan")}


class NotQuickError(Exception):
    """The expression needs the full parser."""


class _Reader:
    def __init__(self, tokens: list[str], point: int) -> None:
        self.tokens, self.point = ["", *reversed(tokens)], point

    def take(self, *wanted: str) -> str:
        return self.tokens.pop() if self.tokens[-1] in wanted else ""

    def sum(self, closer: str) -> Value:
        total = self.product()
        while self.tokens[-1] in ("+", "-"):
            total = numbers.add_values(total, self.product())
        if self.tokens.pop() != closer:
            raise NotQuickError
        return total

    def product(self) -> Value:
        value, divided = self.signed(), False
        while self.tokens[-1] not in _ENDS_A_PRODUCT:
            operator = self.take("*", "/")
            if not operator and (divided or self.tokens[-1][-1].isdigit()):
                raise NotQuickError  # 1/2x and `2 3` have no one meaning.
            factor, divided = self.signed(), operator == "/"
            value = numbers.multiply_values(
                value, numbers.compute_power(factor, _MINUS_ONE) if divided else factor
            )
        return value

    def signed(self) -> Value:
        if sign := self.take("+", "-"):
            return -self.signed() if sign == "-" else self.signed()
        value = self.atom()
        value = numbers.compute_factorial(value) if self.take("!") else value
        return numbers.compute_power(value, self.signed()) if self.take("^") else value

    def call(self, name: str) -> Value:
        exponent = self.atom() if self.take("^") else Fraction(1)
        if exponent == -1 and name in numbers.TRIGONOMETRIC:
            name, exponent = f"a{name}", Fraction(1)
        bare = self.tokens[-1] != "("
        if bare and not (self.tokens[-1].isalnum() or self.tokens[-1] in _GREEK):
            raise NotQuickError
        argument = self.atom()
        while bare and self.tokens[-1] in _PLAIN_VARIABLES:
            argument = numbers.multiply_values(argument, self.atom())
        # How far the argument reaches in \sin x/2 or \sin(x)^2 is the parser's to say.
        plain_power = isinstance(exponent, Fraction) and exponent > 0
        if not plain_power or self.tokens[-1] not in {*_ENDS_A_PRODUCT, *_FUNCTIONS}:
            raise NotQuickError
        value = numbers.call_function(name, argument)
        return value if exponent == 1 else numbers.compute_power(value, exponent)

    def atom(self) -> Value:
        token = self.tokens.pop()
        if token in _CLOSERS:
            return self.sum(_CLOSERS[token])
        if token == "\\frac":
            return numbers.multiply_values(
                self.atom(), numbers.compute_power(self.atom(), _MINUS_ONE)
            )
        if token == "\\binom":
            return numbers.compute_binomial(self.atom(), self.atom())
        if token == "\\sqrt":
            degree = self.atom() if self.tokens[-1] == "[" else Fraction(2)
            return numbers.compute_power(self.atom(), numbers.compute_power(degree, _MINUS_ONE))
        if token in _FUNCTIONS:
            return self.call(_FUNCTIONS[token])
        if token.strip(".")[:1].isdecimal():
            return Fraction(token)
        is_call = token in ("f", "g", "h", *_GREEK_VARIABLES) and self.tokens[-1] == "("
        if not is_call and (token in _GREEK or (token.isalpha() and token.isascii())):
            return numbers.evaluate_symbol(token.lstrip("\\"), self.point)
        raise NotQuickError


def compute_signature(latex: str, up_to_scale: bool) -> numbers.Signature:
    tokens = _TOKEN.findall(latex)
    constant = not any(
        t in _GREEK_VARIABLES or (t.isalpha() and t not in ("i", "e")) for t in tokens
    )
    return numbers.compute_signature(
        lambda point: _Reader(tokens, point).sum(""), constant, up_to_scale
    )
