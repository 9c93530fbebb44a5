"""Arithmetic with limits: exact on fractions, and to 120 digits otherwise.

Expressions are compared by their values at fixed points, so equal ones get equal signatures.
"""

import functools
import math
import zlib
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Value = Any  # A Fraction, or an mpmath number.
Signature = tuple[str, ...]
MAX_BITS = 20_000
POINTS = 4
TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc")
_FUNCTIONS = {
    *(prefix + name for name in TRIGONOMETRIC for prefix in ("", "a")),
    *("sinh", "cosh", "tanh", "log", "exp", "floor", "ceiling"),
}


class TooLargeError(ArithmeticError):
    """The value cannot be had exactly within the limits."""


@functools.cache
def get_mpmath_context() -> Any:
    import mpmath

    context = mpmath.mp.clone()
    context.dps = 120
    return context


def convert_to_float(value: Value) -> Any:
    return (
        get_mpmath_context().mpf(value.numerator) / value.denominator
        if isinstance(value, Fraction)
        else value
    )


def evaluate_symbol(name: str, point: int) -> Value:
    """A variable is positive at one point and negative at the next, so |x| differs from x."""
    if name in ("i", "e", "pi"):
        return {
            "i": get_mpmath_context().j,
            "e": +get_mpmath_context().e,
            "pi": +get_mpmath_context().pi,
        }[name]
    noise = zlib.crc32(f"{point}{name}{point}".encode()) * 2654435761 % 1_000_003
    sign = (1, -1, (-1) ** noise, (-1) ** (noise // 2))[point]
    return Fraction(sign * (noise + 50_000), (99_991, 70_001, 900_007, 9_973)[point])


def _count_bits(value: Value) -> int:
    if isinstance(value, Fraction):
        return max(value.numerator.bit_length(), value.denominator.bit_length())
    return abs(get_mpmath_context().mag(value)) if value else 0


def add_values(a: Value, b: Value) -> Value:
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        if _count_bits(a) + _count_bits(b) > 2 * MAX_BITS:
            raise TooLargeError
        return a + b
    a, b = convert_to_float(a), convert_to_float(b)
    if a and b and abs(get_mpmath_context().mag(a) - get_mpmath_context().mag(b)) > 170:
        raise TooLargeError  # The smaller term would vanish from the signature.
    return Fraction(0) if abs(a + b) <= 1e-100 * abs(a) else a + b


def multiply_values(a: Value, b: Value) -> Value:
    if _count_bits(a) + _count_bits(b) > 2 * MAX_BITS:
        raise TooLargeError
    exact = isinstance(a, Fraction) and isinstance(b, Fraction)
    return a * b if exact else convert_to_float(a) * convert_to_float(b)


def compute_power(base: Value, exponent: Value) -> Value:
    if abs(exponent) * max(_count_bits(base), 1) > MAX_BITS:
        raise TooLargeError
    if isinstance(exponent, Fraction) and exponent.denominator == 1:
        return base**exponent.numerator
    odd_root = isinstance(exponent, Fraction) and exponent.denominator % 2
    if odd_root and not base.imag and base.real < 0:
        return (-1) ** (exponent.numerator % 2) * compute_power(-base, exponent)
    return get_mpmath_context().power(convert_to_float(base), convert_to_float(exponent))


def _convert_to_count(value: Value, limit: int) -> int:
    if not isinstance(value, Fraction) or value.denominator != 1 or not 0 <= value <= limit:
        raise TooLargeError
    return value.numerator


def compute_factorial(n: Value) -> Value:
    return Fraction(math.factorial(_convert_to_count(n, 2100)))


def compute_binomial(n: Value, k: Value) -> Value:
    return Fraction(math.comb(_convert_to_count(n, MAX_BITS), _convert_to_count(k, MAX_BITS)))


def call_function(name: str, *values: Value) -> Value:
    if name not in _FUNCTIONS or (name != "log" and abs(values[0]) > 1e4):
        raise TooLargeError
    value = getattr(get_mpmath_context(), name.removesuffix("ing"))(*map(convert_to_float, values))
    return Fraction(0) if name in ("sin", "cos", "tan", "cot") and abs(value) < 1e-110 else value


def _format_value(value: Value) -> str:
    if not isinstance(value, Fraction):
        if not get_mpmath_context().isfinite(value):
            raise TooLargeError
        real, imaginary = (
            x if abs(x) > 1e-95 * abs(value) else 0 for x in (value.real, value.imag)
        )
        near = None
        if not imaginary and _count_bits(real) < 100:
            near = Fraction(
                get_mpmath_context().nstr(get_mpmath_context().mpf(real), 110)
            ).limit_denominator(10**25)
        if near is None or abs(convert_to_float(near) - real) > 1e-95 * abs(real):
            return " ".join(
                get_mpmath_context().nstr(get_mpmath_context().mpf(x), 80)
                for x in (real, imaginary)
            )
        value = near
    return f"{value.numerator:x}/{value.denominator:x}"


def compute_signature(
    evaluate: Callable[[int], Value], constant: bool, up_to_scale: bool
) -> Signature:
    """One value for a constant, and one for each point otherwise."""
    values = [evaluate(point) for point in range(1 if constant else POINTS)]
    if up_to_scale:
        values = [
            multiply_values(value, compute_power(values[0], Fraction(-1))) for value in values
        ]
    spellings = tuple(map(_format_value, values))
    return spellings[:1] if len(set(spellings)) == 1 else spellings
