"""Selection rules that avoid buying the same mistake twice.

Steps are compared by their mathematics, not by their wording. Final-answer grades, which are
free, suggest where a solution first goes wrong: where it leaves the right-answer solutions.
"""

import collections
import functools
import heapq
import re
from collections.abc import Iterator, Sequence

from prm.analysis.candidates import Candidate, Candidates, sort_by_score
from prm.data.records import get_steps, list_labelled_steps

StepSignature = tuple[str, ...]
WeightedSignatures = list[tuple[StepSignature, float]]
_USUAL_SHARE = 0.5
_MISTAKE_WORTH = 2.0  # Of one that is always made, relative to a right step.
_REPEAT_WORTH = 0.5


@functools.lru_cache(maxsize=2**16)
def compute_step_signature(step: str) -> StepSignature:
    """A step's numbers and operators, in order; or, if it has no number, its set of words."""
    if re.search(r"\d", step):
        return tuple(re.findall(r"\d+(?:\.\d+)?|[-+*/^<>]|\\(?:frac|sqrt)", step))
    return tuple(sorted(set(re.findall(r"\w{4,}", step.casefold()))))


def select_departures(pool: Candidates, n: int) -> list[int]:
    """The best right-answer solution, then the best that leave its path at each different step."""
    best = sort_by_score(pool.fresh)
    known = [tuple(get_steps(s)) for s in pool.labelled if s.get("is_correct")]
    first = [] if known else [c for c in best if c.correct][:1]
    path = {
        compute_step_signature(step)
        for steps in known[:1] + [c.steps for c in first]
        for step in steps
    }
    turns: collections.Counter[int | None] = collections.Counter()
    queue: list[tuple[bool, int, int, int]] = []
    for candidate in (c for c in best if c not in first):
        leaves = next(
            (i for i, s in enumerate(candidate.steps) if compute_step_signature(s) not in path),
            None,
        )
        queue.append((leaves is None, turns[leaves], len(queue), candidate.index))
        turns[leaves] += 1
    return ([c.index for c in first] + [entry[-1] for entry in sorted(queue)])[:n]


def _list_weighted_signatures(pool: Candidates) -> Iterator[tuple[Candidate, WeightedSignatures]]:
    """What labelling each solution should teach: its steps up to the first that looks wrong.

    A step looks right if right-answer solutions often contain it. A mistake is worth more the
    more often it is made.
    """
    written: collections.Counter[StepSignature] = collections.Counter()
    in_right: collections.Counter[StepSignature] = collections.Counter()
    for (steps, correct), count in collections.Counter(
        (c.steps, c.correct) for c in pool.finished
    ).items():
        for key in set(map(compute_step_signature, steps)):
            written[key] += count
            in_right[key] += count * correct
    usual = _USUAL_SHARE * max(1, sum(candidate.correct for candidate in pool.finished))
    for candidate in pool.fresh:
        lessons, before = [], len(pool.finished)
        for key in map(compute_step_signature, candidate.steps):
            if in_right[key] < usual:
                lessons.append((key, _MISTAKE_WORTH * min(1, written[key] / before)))
                break
            lessons.append((key, 1.0))
            before = written[key]
        yield candidate, lessons


def select_by_coverage(pools: Sequence[Candidates], n: int) -> list[list[int]]:
    """Greedily buys, across problems, the solution that should teach most that is new."""
    covered = collections.Counter(
        compute_step_signature(get_steps(sample)[index])
        for pool in pools
        for sample in pool.labelled
        for index, _ in list_labelled_steps(sample)
    )

    def gain(lessons: WeightedSignatures) -> float:
        return sum(worth * _REPEAT_WORTH ** covered[key] for key, worth in lessons)

    heap = [
        (-gain(lessons), order, problem, candidate.index, lessons)
        for problem, pool in enumerate(pools)
        for order, (candidate, lessons) in enumerate(_list_weighted_signatures(pool))
    ]
    heapq.heapify(heap)
    chosen: list[list[int]] = [[] for _ in pools]
    while heap:
        _, order, problem, index, lessons = heapq.heappop(heap)
        if len(chosen[problem]) == n:
            continue
        # Gains only fall, so an entry that is still the best once refreshed is the best of all.
        if heap and -gain(lessons) > heap[0][0]:
            heapq.heappush(heap, (-gain(lessons), order, problem, index, lessons))
            continue
        chosen[problem].append(index)
        covered.update(key for key, _ in lessons)
    return chosen
