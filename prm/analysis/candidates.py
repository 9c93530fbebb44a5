"""What a selection rule knows about one problem."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from prm.data.jsonl import Record
from prm.data.records import get_steps


class Candidate(NamedTuple):
    index: int  # type: ignore[assignment]
    steps: tuple[str, ...]
    correct: bool  # By its final answer.
    score: tuple[float, float]  # The selector's; the second number breaks ties.
    step_logs: Sequence[float]  # The selector's log probability that each step is good.


@dataclasses.dataclass
class Candidates:
    finished: Sequence[Candidate]  # Every finished sample, repeats included.
    labelled: Sequence[Record]  # What has been bought already.
    rng: np.random.Generator

    @functools.cached_property
    def fresh(self) -> list[Candidate]:
        """Each solution once, in the order of a random draw, without those already labelled."""
        first: dict[tuple[str, ...], Candidate] = {}
        for position in self.rng.permutation(len(self.finished)).tolist():
            candidate = self.finished[position]
            kept = first.setdefault(candidate.steps, candidate)
            if (candidate.score, -candidate.index) > (kept.score, -kept.index):
                first[candidate.steps] = candidate
        for sample in self.labelled:
            first.pop(tuple(get_steps(sample)), None)
        return list(first.values())


def sort_by_score(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Best first. The sort is stable, so ties keep their seeded order."""
    return sorted(candidates, key=lambda candidate: candidate.score, reverse=True)
