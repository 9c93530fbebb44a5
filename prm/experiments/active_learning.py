"""Active learning, as in section 4.2 of the paper."""

from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from prm.config_schema import SweepConfig
from prm.data.jsonl import Record
from prm.experiments.acquisition import LabelSource, score_pool
from prm.stages import Stage


class Selector(NamedTuple):
    labelled: list[Record]  # What it was trained on.
    scores: Stage  # Its scores for the whole training pool.


def train_selector[ConfigType: SweepConfig](
    source: LabelSource[ConfigType], name: str, labelled: list[Record], seed: int, mesh: Mesh
) -> Selector:
    """Trains a PRM on `labelled`, and scores the training pool with it."""
    model = source.study.train_student(name, "prm", labelled, seed, mesh)
    stage_name = name.removeprefix("selector-")
    return Selector(labelled, score_pool(source.study, stage_name, source.pool, model, mesh))


def run_active_learning[ConfigType: SweepConfig](
    source: LabelSource[ConfigType],
    selector: Selector,
    name: str,
    rule: str,
    size: int,
    seed: int,
    mesh: Mesh,
) -> list[Record]:
    """Returns the selector's labels, and those of `size` more solutions for each problem.

    Each round labels what `rule` selects by the selector's scores. The paper has one round; with
    more, the selector is retrained on all labels so far before each later one.
    """
    labelled = selector.labelled
    rounds = np.array_split(range(size), min(size, source.config.rounds))
    for number, ranks in enumerate(rounds, start=1):
        round_name = f"{name}-round{number}"
        if number > 1:
            selector = train_selector(source, f"selector-{round_name}", labelled, seed, mesh)
        labelled = labelled + source.acquire_labels(
            round_name, rule, len(ranks), seed, selector.scores, labelled
        )
    return labelled
