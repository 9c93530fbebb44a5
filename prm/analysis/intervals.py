"""Bootstrap intervals. Draws depend only on the counts, so all methods are resampled in pairs."""

import functools
from typing import Any

import numpy as np

DRAWS = 2000


@functools.lru_cache(maxsize=8)
def get_resample_counts(count: int, stream: int = 0) -> np.ndarray:
    """[draw, item]: how often each resample holds each item. Bytes keep it small."""
    rng = np.random.default_rng([count, stream])
    counts = np.empty((DRAWS, count), np.uint8)
    for row in counts:
        row[:] = np.bincount(rng.integers(count, size=count), minlength=count)
    return counts


def resample_means(by_problem: np.ndarray) -> np.ndarray:
    """[problem, ...] to [draw, ...]."""
    count = len(by_problem)
    parts = np.array_split(get_resample_counts(count), 20)
    return np.concatenate([np.tensordot(part / count, by_problem, 1) for part in parts])


def resample_over_seeds(by_problem_and_seed: np.ndarray) -> np.ndarray:
    """[problem, seed, ...] to [draw, ...], resampling both."""
    means = resample_means(by_problem_and_seed)
    seeds = means.shape[1]
    return np.einsum("ds,ds...->d...", get_resample_counts(seeds, 1) / seeds, means)


def compute_interval(draws: np.ndarray) -> Any:
    """The middle 95% of [draw, ...], as nested lists that end in [low, high]."""
    return np.moveaxis(np.percentile(draws, [2.5, 97.5], axis=0), 0, -1).round(10).tolist()
