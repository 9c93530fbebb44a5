"""One problem's chance of being solved from N of its M samples."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

_VOTES_PER_PROBLEM = 400_000


@functools.lru_cache(maxsize=64)
def _compute_survival(size: int, ns: tuple[int, ...]) -> np.ndarray:
    """[N, i]: the chance that N random slots miss the top i, C(M-i, N) / C(M, N).

    As a running product of ratios it cannot overflow.
    """
    left = size - np.arange(size)
    ratios = np.maximum(left - np.array(ns)[:, None], 0) / left
    return np.hstack([np.ones((len(ns), 1)), np.cumprod(ratios, axis=1)])


def compute_best_of_n(scores: np.ndarray, credit: np.ndarray, ns: Sequence[int]) -> np.ndarray:
    """The exact mean credit of the top-scoring sample among N. Tied samples share their chance.

    `scores` is [M], or [M, keys] when later keys break ties.
    """
    keys = scores.reshape(len(scores), -1)
    order = np.lexsort(-keys.T[::-1])
    ranked = keys[order]
    bounds = np.flatnonzero(np.r_[True, (ranked[1:] != ranked[:-1]).any(axis=1), True])
    tie_credit = np.add.reduceat(credit[order].astype(float), bounds[:-1]) / np.diff(bounds)
    return np.clip(-np.diff(_compute_survival(len(order), tuple(ns))[:, bounds]) @ tie_credit, 0, 1)


@functools.lru_cache(maxsize=2)
def _make_shuffles(size: int) -> np.ndarray:
    """[slot, trial]. Each shuffle comes with its rotations, so every slot leads about as often."""
    trials = int(np.clip(_VOTES_PER_PROBLEM // size, 100, 4000))
    rng = np.random.default_rng(size)
    turns = min(size, 8)
    orders = [rng.permutation(size) for _ in range(-(-trials // turns))]
    return np.array([np.roll(o, t * size // turns) for o in orders for t in range(turns)]).T.copy()


def compute_vote_accuracy(
    classes: np.ndarray,
    correct: np.ndarray,
    weights: Mapping[str, np.ndarray],
    ns: Sequence[int],
    seed: int,
) -> dict[str, np.ndarray]:
    """The mean credit of the answer with most weight among N, for each way of weighting.

    `classes` numbers the distinct answers from 1, with 0 for no answer; `ns` ascends. Tied answers
    share the credit. The result does not depend on the samples' order.
    """
    count = classes.max() + 1
    class_credit = np.bincount(classes, correct, count) / np.maximum(np.bincount(classes), 1)
    class_credit[0] = 0
    results = {}
    shuffles = np.random.default_rng(seed).permutation(len(classes))[_make_shuffles(len(classes))]
    trials = shuffles.shape[1]
    cells = np.sort(classes)[shuffles[: ns[-1]]] * trials + np.arange(trials)
    for name, weight in weights.items():
        # The floor makes an answer with no weight beat one that was not drawn.
        drawn = np.maximum(weight[np.lexsort([weight, classes])], 1e-300)[shuffles[: ns[-1]]]
        totals, credit = np.zeros((count, trials)), []
        for start, stop in zip([0, *ns], ns, strict=False):
            new = np.bincount(cells[start:stop].ravel(), drawn[start:stop].ravel(), totals.size)
            totals += new.reshape(count, trials)
            totals[0] = 1e-305  # "No answer" wins only when there is no other.
            winners = totals >= totals.max(axis=0) * (1 - 1e-12)
            credit.append(np.mean(class_credit @ winners / winners.sum(axis=0)))
        results[name] = np.where(np.array(ns) == 1, class_credit[classes].mean(), credit)
    return results
