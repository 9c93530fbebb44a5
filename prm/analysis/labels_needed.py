"""How many labels a learning curve needs to reach a given accuracy."""

from collections.abc import Sequence

import numpy as np


def compute_labels_needed(
    costs: Sequence[float], accuracies: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Where each curve, [draw, size], first reaches its target, interpolated in log(cost).

    A curve that starts above its target is charged its first cost. One that never gets there
    needs infinitely many.
    """
    logs, draws = np.log(costs), np.arange(len(accuracies))
    reached = accuracies >= targets[:, None] - 1e-12
    after = reached.argmax(axis=1)
    before = np.maximum(after - 1, 0)
    low, high = accuracies[draws, before], accuracies[draws, after]
    share = np.clip((targets - low) / np.maximum(high - low, 1e-12), 0, 1)
    needed = np.exp(logs[before] + share * (logs[after] - logs[before]))
    return np.where(reached.any(axis=1), needed, np.inf)


def summarise_estimate(values: np.ndarray) -> dict[str, float | list[float | None] | None]:
    """The first value, with the middle 95% of the rest. None stands for unbounded."""
    low = np.percentile(values[1:], 2.5, method="lower")
    high = np.percentile(values[1:], 97.5, method="higher")
    value, *bounds = (float(x) if np.isfinite(x) else None for x in (values[0], low, high))
    return {"value": value, "interval": bounds}
