"""From step probabilities to one score for a solution: the paper's Table 4."""

import math
from collections.abc import Sequence

from prm.data.jsonl import Record
from prm.data.validation import get_model_name, is_number
from prm.errors import UserError

REDUCTIONS = {"product": sum, "min": min, "last": lambda logs: logs[-1]}  # On logarithms.
TABLE_4 = [
    (reduce, neutral) for neutral in ("positive", "negative") for reduce in ("product", "min")
]


def get_probs_field(name: str) -> str:
    return "rating_probs" if name == "prm" else f"{name}_rating_probs"


def compute_step_log_scores(
    rating_probs: Sequence[Record], neutral: str = "positive"
) -> list[float]:
    """Each step's log probability of being good."""
    logs = []
    for step in rating_probs:
        good, bad = step.get("1", 0.0), step.get("-1", 0.0)
        if neutral == "positive":
            good += step.get("0", 0.0)
        else:
            bad += step.get("0", 0.0)
        # Near 1, only the small probability still has its digits.
        precise = bad < 1e-6 and good > 1 - 1e-6
        logs.append(math.log1p(-bad) if precise else math.log(good) if good else -math.inf)
    return logs


def compute_step_scores(rating_probs: Sequence[Record]) -> list[float]:
    """Each step's probability of being good."""
    return [math.exp(log) for log in compute_step_log_scores(rating_probs)]


def check_score_name(name: str) -> None:
    """Refuses a model name that `prm eval` uses for a method of its own."""
    if name in ("majority", "oracle") or name.endswith("_weighted"):
        raise UserError(
            f"the name {name} is reserved, so `{name}_score` cannot hold a model's score"
        )


def compute_log_score(
    rating_probs: Sequence[Record], reduce: str = "product", neutral: str = "positive"
) -> float:
    logs = compute_step_log_scores(rating_probs, neutral)
    return REDUCTIONS[reduce](logs) if logs else -math.inf  # type: ignore[operator]


def get_ranking_key(
    sample: Record, name: str, reduce: str | None = None, neutral: str | None = None
) -> tuple[float, float] | None:
    """The score, then its logarithm, which separates scores that round to the same number.

    A stored `NAME_score` stands unless a rule is asked for.
    """
    stored, probs = sample.get(f"{name}_score"), sample.get(get_probs_field(name))
    if probs is None:
        return None if stored is None else (stored, 0.0)
    log = compute_log_score(probs, reduce or "product", neutral or "positive")
    return math.exp(log) if stored is None or reduce or neutral else stored, log


def list_score_names(sample: Record) -> set[str]:
    """The models whose scores a row holds."""
    names = set()
    for field, value in sample.items():
        if field.endswith("_score") and is_number(value):
            names.add(field.removesuffix("_score"))
        elif field.endswith("rating_probs") and value is not None:
            names.add(get_model_name(field))
    return names
