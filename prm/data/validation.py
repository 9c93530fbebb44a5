"""Checks a sample's fields, and gives one spelling to values that have several."""

import math
import re
from typing import Any

from prm.data.jsonl import ParsedRow, exceeds_max_nesting, make_nesting_error
from prm.errors import UserError

_TRUTH = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_RATINGS = {1: 1, 0: 0, -1: -1, None: None, "1": 1, "+1": 1, "0": 0, "-1": -1, "": None}
_DECIMAL = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_PROBABILITY_KEYS = {"-1", "0", "1"}


def parse_bool(value: Any) -> bool:
    if (spelling := str(value).strip().lower()) not in _TRUTH:
        raise ValueError("must be true or false")
    return _TRUTH[spelling]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _parse_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    return value


def _parse_scalar(value: Any) -> Any:
    if isinstance(value, (list, dict)):
        raise ValueError("must be text or a number")
    return value


def _parse_steps(value: Any) -> list[str]:
    if not isinstance(value, list) or not set(map(type, value)) <= {str}:
        raise ValueError("must be a list of strings")
    return value


def _parse_ratings(value: Any) -> list[int | None]:
    # False equals 0, which would turn a wrong step into a neutral one.
    if not isinstance(value, list) or any(
        isinstance(rating, bool | list | dict) or rating not in _RATINGS for rating in value
    ):
        raise ValueError("must be a list of 1, 0, -1 or null")
    return [_RATINGS[rating] for rating in value]


def _parse_probabilities(value: Any) -> list[dict[str, float]]:
    message = 'must hold probabilities, as {"-1": p, "0": p, "1": p} for each step'
    if not isinstance(value, list):
        raise ValueError(message)
    is_complete = True
    try:
        for step in value:
            negative, neutral, positive = step.get("-1", 0), step.get("0", 0), step.get("1", 0)
            is_valid = negative >= 0 and neutral >= 0 and positive >= 0
            if not (is_valid and negative + neutral + positive <= 1.05):
                raise ValueError(message)
            if step.keys() != _PROBABILITY_KEYS:
                if not step or not step.keys() <= _PROBABILITY_KEYS:
                    raise ValueError(message)
                is_complete = False
    except AttributeError, TypeError:
        raise ValueError(message) from None
    return value if is_complete else [_complete_probabilities(step) for step in value]


def _complete_probabilities(step: dict[str, float]) -> dict[str, float]:
    """Gives a missing negative or positive class the remaining probability."""
    missing = {"-1", "1"} - step.keys()
    if len(missing) > 1:
        raise ValueError('must give "1" or "-1" for each step')
    return step | dict.fromkeys(missing, max(0.0, 1 - sum(step.values())))


def _parse_soft_ratings(value: Any) -> list[float | None]:
    if not isinstance(value, list) or not all(
        p is None or (is_number(p) and 0 <= p <= 1) for p in value
    ):
        raise ValueError("must be a list of probabilities or nulls")
    return value


def _is_numeric(value: Any) -> bool:
    """Spreadsheets save numbers as text. Any other text in `NAME_score` is the user's own field."""
    return is_number(value) or (isinstance(value, str) and bool(_DECIMAL.fullmatch(value)))


def _parse_score(value: Any) -> float | None:
    if value == "":
        return None
    try:
        score = float(value) if isinstance(value, str) else value
        if math.isfinite(score):
            return score
    except TypeError, ValueError, OverflowError:
        pass
    raise ValueError("must be a finite number")


def _parse_verdict(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None if value == "" else parse_bool(value)


_CHECKS = {
    "problem": _parse_text,
    "text": _parse_text,
    "unique_id": _parse_scalar,
    "answer": _parse_scalar,
    "ground_truth_answer": _parse_scalar,
    "tree": _parse_scalar,
    "steps": _parse_steps,
    "ratings": _parse_ratings,
    "soft_ratings": _parse_soft_ratings,
    "alternative": _parse_verdict,
    "is_correct": _parse_verdict,
    "seen_in_training": _parse_verdict,
    "prm_score": _parse_score,
    "orm_score": _parse_score,
}


def get_model_name(probs_field: str) -> str:
    """Returns NAME for the field `NAME_rating_probs`, and `prm` for `rating_probs`."""
    return probs_field.removesuffix("rating_probs").removesuffix("_") or "prm"


def validate_row(row: ParsedRow) -> ParsedRow:
    per_step = []
    for field, value in row.items():
        if value is None:
            continue
        check: Any = _CHECKS.get(field)
        if check is None and field.endswith("rating_probs"):
            check = _parse_probabilities
        elif check is None and field.endswith("_score") and _is_numeric(value):
            check = _parse_score
        if check is None:
            if isinstance(value, list | dict) and exceeds_max_nesting([value]):
                raise make_nesting_error(row.origin)
            continue
        try:
            row[field] = check(value)
        except ValueError as error:
            shown = "NaN" if value != value else f"{value!r:.60}"
            raise UserError(f"{row.origin}: `{field}` {error}, not {shown}") from None
        if check is _parse_probabilities and f"{get_model_name(field)}_steps" in row:
            continue  # That model split the text into steps of its own.
        if check in (_parse_steps, _parse_ratings, _parse_soft_ratings, _parse_probabilities):
            per_step.append(field)
    if per_step and len({len(row[field]) for field in per_step}) > 1:
        lengths = ", ".join(f"`{field}` has {len(row[field])}" for field in per_step)
        raise UserError(f"{row.origin}: lengths differ: {lengths}")
    return row
