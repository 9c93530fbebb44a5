"""How well step scores match step labels: ProcessBench's first-error F1, and step-level AUC."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from prm.analysis.intervals import compute_interval, get_resample_counts, resample_means
from prm.analysis.pools import apply_seen_policy
from prm.analysis.scoring_rules import get_probs_field, list_score_names
from prm.data.formats import parse_samples
from prm.data.jsonl import Record, format_location
from prm.data.records import get_problem_id, list_labelled_steps, require_field
from prm.data.validation import is_number
from prm.errors import UserError

THRESHOLD = 0.5  # Fixed beforehand: a step is wrong when negative is likelier than not.
THRESHOLD_GRID = [round(0.05 * i, 2) for i in range(1, 20)]


def find_first_error(negative_probs: Sequence[float], threshold: float) -> int | None:
    return next((i for i, p in enumerate(negative_probs) if p > threshold), None)


def _count_outcomes(truth: int | None, found: int | None) -> list[bool]:
    """Has an error; that error was found; has none; none was found."""
    has_error, right = truth is not None, truth == found
    return [has_error, has_error and right, not has_error, not has_error and right]


def _compute_rates(tallies: np.ndarray) -> np.ndarray:
    """[..., 4] to [..., (accuracy with an error, accuracy without, their harmonic mean)]."""
    erroneous, correct = (tallies[..., i + 1] / np.maximum(tallies[..., i], 1e-12) for i in (0, 2))
    f1 = 2 * erroneous * correct / np.maximum(erroneous + correct, 1e-12)
    return np.stack([erroneous, correct, f1], axis=-1)


def compute_first_error_f1(truth: Sequence[int | None], found: Sequence[int | None]) -> float:
    return float(
        _compute_rates(np.sum(list(map(_count_outcomes, truth, found, strict=True)), axis=0))[2]
    )


def _get_negative_probs(sample: Record, model: str) -> list[float]:
    field = get_probs_field(model)
    if sample.get(field) is None:
        names = [
            name for name in sorted(list_score_names(sample)) if sample.get(get_probs_field(name))
        ]
        advice = f"pass --score with one of {', '.join(names)}" if names else "score the file"
        raise UserError(f"{format_location(sample)}: no `{field}`; {advice}, or pass --model")
    if sample.get(f"{model}_steps"):
        raise UserError(
            f"{format_location(sample)}: `{field}` is for other steps than the rated ones"
        )
    return [step["-1"] for step in sample[field]]


def compute_weighted_auc(negative_weights: np.ndarray, other_weights: np.ndarray) -> float:
    """Each array has one weight for each score, in ascending order of P(negative)."""
    pair_weight = negative_weights.sum() * other_weights.sum()
    others_below = np.cumsum(other_weights) - other_weights / 2
    return float(negative_weights @ others_below / pair_weight) if pair_weight else 0.5


def processbench(
    parts: Mapping[str, Iterable[Record]],
    threshold: float = THRESHOLD,
    seen: str = "stop",
    model: str = "prm",
) -> dict[str, Any]:
    """First-error accuracy and F1 for each part, and the mean F1. Intervals resample problems."""
    if not 0 <= threshold <= 1:
        raise UserError(f"the threshold is a probability, from 0 to 1, not {threshold}")
    reports = {}
    draws: list[np.ndarray] = []
    for name, samples in parts.items():
        by_problem: dict[str, Any] = collections.defaultdict(lambda: np.zeros(4))
        for sample in apply_seen_policy(parse_samples(samples), seen):
            if not is_number(label := require_field(sample, "label")):
                raise UserError(f"{format_location(sample)}: `label` must be a step's index, or -1")
            found = find_first_error(_get_negative_probs(sample, model), threshold)
            by_problem[get_problem_id(sample)] += _count_outcomes(
                None if label < 0 else label, found
            )
        tallies = np.array([by_problem[key] for key in sorted(by_problem)]).reshape(-1, 4)
        with_error, _, without_error, _ = tallies.sum(axis=0)
        if not (with_error and without_error):
            raise UserError(f"{name}: F1 needs solutions both with and without a wrong step")
        erroneous, correct, f1 = _compute_rates(tallies.sum(axis=0)).tolist()
        draws.append(
            np.random.default_rng(len(draws)).permutation(
                _compute_rates(resample_means(tallies))[:, 2]
            )
        )
        reports[name] = {
            "solutions": int(with_error + without_error),
            "error_accuracy": erroneous,
            "correct_accuracy": correct,
            "f1": f1,
            "interval": compute_interval(draws[-1]),
        }
    mean = float(np.mean([report["f1"] for report in reports.values()]))
    spread = compute_interval(np.mean(draws, axis=0))
    return {"threshold": threshold, "parts": reports, "f1": mean, "interval": spread}


def step_auc(samples: Iterable[Record], seen: str = "stop", model: str = "prm") -> dict[str, Any]:
    """The chance that a step rated -1 looks worse than one rated 0 or +1, over all rated steps."""
    problems: dict[str, int] = {}
    steps = []
    for sample in apply_seen_policy(parse_samples(samples), seen):
        negative = _get_negative_probs(sample, model)
        for index, rating in list_labelled_steps(sample):
            problem = problems.setdefault(get_problem_id(sample), len(problems))
            steps.append((negative[index], rating == -1, problem))
    if len({is_wrong for _, is_wrong, _ in steps}) < 2:
        raise UserError("AUC needs `ratings` with both negative and other steps")
    probs, wrong, owner = map(np.array, zip(*steps, strict=True))
    level = np.unique(probs, return_inverse=True)[1]

    def auc(problem_weights: np.ndarray) -> float:
        bad, good = (np.bincount(level, problem_weights[owner] * kind) for kind in (wrong, ~wrong))
        return compute_weighted_auc(bad, good)

    draws = np.array([auc(counts / len(problems)) for counts in get_resample_counts(len(problems))])
    counts = {"problems": len(problems), "steps": len(steps)}
    return counts | {"auc": auc(np.ones(len(problems))), "interval": compute_interval(draws)}
