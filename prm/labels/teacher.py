"""A PRM as the labeller."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from prm.analysis import TEACHER_THRESHOLD
from prm.analysis.processbench import THRESHOLD_GRID, compute_first_error_f1, find_first_error
from prm.data.formats import parse_samples
from prm.data.jsonl import Record, copy_with_fields
from prm.data.records import has_ratings, replace_ratings, require_field
from prm.errors import UserError
from prm.inference.score import score
from prm.models.model import Model


def _score_steps(
    teacher: Model, samples: Iterable[Record]
) -> Iterator[tuple[Record, list[Record]]]:
    """Yields each sample with its `steps`, and the teacher's probabilities for each step."""
    if teacher.spec.objective != "prm":
        raise UserError(f"a teacher must be a PRM, but this model is {teacher.spec.objective}")
    originals, to_score = itertools.tee(parse_samples(samples))
    # Ratings belong to a sample's `steps`, so those are never split afresh.
    to_score = (copy_with_fields(sample, steps_from_text=False) for sample in to_score)
    for original, scored in zip(originals, score(teacher, to_score, "teacher"), strict=True):
        yield copy_with_fields(original, steps=scored["steps"]), scored["teacher_rating_probs"]


def _rate_steps(
    rating_probs: Sequence[Record],
    threshold: float,
    rate_neutral: bool,
    rate_after_first_error: bool,
) -> list[int | None]:
    ratings: list[int | None] = [None] * len(rating_probs)
    for index, probs in enumerate(rating_probs):
        if probs["-1"] > threshold:
            ratings[index] = -1
            if not rate_after_first_error:
                break
        else:
            ratings[index] = 0 if rate_neutral and probs.get("0", 0) > probs["1"] else 1
    return ratings


def label_by_teacher(
    teacher: Model,
    samples: Iterable[Record],
    threshold: float = TEACHER_THRESHOLD,
    rate_neutral: bool = False,
    rate_after_first_error: bool = False,
    relabel: bool = False,
) -> Iterator[Record]:
    """Rates a step -1 if P(negative) is above `threshold`, and otherwise 1.

    With `rate_neutral`, a step that is not -1 is rated 0 if neutral is likelier than positive.
    A sample that has ratings keeps them, unless `relabel`.
    """
    if not 0 <= threshold <= 1:
        raise UserError(f"the threshold is a probability, from 0 to 1, not {threshold}")
    for sample, rating_probs in _score_steps(teacher, samples):
        if relabel or not has_ratings(sample):
            ratings = _rate_steps(rating_probs, threshold, rate_neutral, rate_after_first_error)
            sample = replace_ratings(sample, ratings)
        yield sample


def label_by_stored_scores(
    samples: Iterable[Record], threshold: float, rate_neutral: bool, rate_after_first_error: bool
) -> Iterator[Record]:
    """Rates steps as `label_by_teacher` does, from each sample's own `rating_probs`."""
    for sample in samples:
        rating_probs = require_field(sample, "rating_probs")
        ratings = _rate_steps(rating_probs, threshold, rate_neutral, rate_after_first_error)
        yield replace_ratings(sample, ratings)


def calibrate(teacher: Model, held_out: Sequence[Record]) -> float:
    """The threshold with the best first-error F1 on labelled solutions."""
    rated = [s for s in held_out if -1 in (r := s.get("ratings") or [None]) or r[-1] is not None]
    truth = [s["ratings"].index(-1) if -1 in s["ratings"] else None for s in rated]
    if None not in truth or set(truth) == {None}:
        raise UserError("calibration needs rated solutions both with and without a wrong step")
    negatives = [[step["-1"] for step in probs] for _, probs in _score_steps(teacher, rated)]
    # A PRM800K alternative rates only its last step, so the steps before it are not judged.
    negatives = [
        [p * (r is not None) for p, r in zip(ps, s["ratings"], strict=True)]
        for ps, s in zip(negatives, rated, strict=True)
    ]
    f1 = [
        compute_first_error_f1(truth, [find_first_error(p, t) for p in negatives])
        for t in THRESHOLD_GRID
    ]
    best = np.flatnonzero(np.array(f1) == max(f1))
    return THRESHOLD_GRID[best[len(best) // 2]]
