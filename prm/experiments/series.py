"""Learning curves: for each way of acquiring labels, a student at every size and seed."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from jax.sharding import Mesh

from prm.analysis.learning_curves import Cell, Grid
from prm.analysis.selection import find_rule
from prm.config_schema import SweepConfig
from prm.data.jsonl import Record
from prm.data.records import get_problem_id, list_labelled_steps
from prm.errors import UserError
from prm.experiments.acquisition import LabelSource
from prm.experiments.active_learning import Selector, run_active_learning, train_selector
from prm.experiments.evaluation import Curves, Evaluator
from prm.experiments.study import check_study
from prm.progress import log_message
from prm.training.sweep import run_jobs


@dataclasses.dataclass(frozen=True)
class Series:
    rule: str | None = None  # None takes the uniform labels, which such series share.
    supervision: Literal["steps", "shuffled_steps", "teacher_outcome", "final_answer"] = "steps"

    @property
    def uses_selector(self) -> bool:
        return self.rule is not None and find_rule(self.rule).needs_scores


def check_sweep(config: SweepConfig) -> None:
    check_study(config)
    if not (config.sizes or config.pool_path):
        raise UserError("sizes is empty; give some, as in --config.sizes=1,2,5")
    max_size, selector_size = max(config.sizes, default=1), config.selector_samples_per_problem
    if max_size + selector_size > config.pool_size > 0:
        raise UserError(
            f"a size of {max_size} and selector_samples_per_problem={selector_size} exceed"
            f" pool_size={config.pool_size}; lower sizes or raise pool_size"
        )
    if not (config.teacher or config.prepare or config.teacher_training or config.pool_path):
        raise UserError("teacher is not set; pass --config.teacher=MODEL")


def shuffle_ratings(samples: Sequence[Record], seed: int) -> list[Record]:
    """Permutes the ratings across all rated steps, so that they carry no information."""
    ratings = [rating for sample in samples for rating in sample["ratings"] if rating is not None]
    shuffled = iter(np.random.default_rng(seed).permutation(ratings).tolist())
    return [
        sample | {"ratings": [None if r is None else next(shuffled) for r in sample["ratings"]]}
        for sample in samples
    ]


class Sweep[ConfigType: SweepConfig]:
    def __init__(self, source: LabelSource[ConfigType], evaluator: Evaluator) -> None:
        self.source, self.evaluator = source, evaluator
        self.study, self.config = source.study, source.config
        self.seeds = range(self.config.seed, self.config.seed + self.config.seeds)
        self._uniform_labels: dict[int, list[Record]] = {}
        self._selectors: dict[int, Selector] = {}

    def get_uniform_labels(self, size: int, seed: int) -> list[Record]:
        return [sample for sample in self._uniform_labels[seed] if sample["rank"] < size]

    def _get_label_cost(self, series: Series, size: int) -> int:
        """A series that uses the selector also pays for the selector's labels."""
        return size + self.config.selector_samples_per_problem if series.uses_selector else size

    def _prepare_seed(self, all_series: Sequence[Series], seed: int, mesh: Mesh) -> None:
        selector_size = self.config.selector_samples_per_problem
        uniform_sizes = self.config.sizes if any(s.rule is None for s in all_series) else ()
        max_size = max([selector_size, *uniform_sizes])
        self._uniform_labels[seed] = self.source.acquire_uniform_labels(max_size, seed)
        if any(series.uses_selector for series in all_series):
            labelled = self.get_uniform_labels(selector_size, seed)
            name = f"process-{selector_size}-seed{seed}"
            self._selectors[seed] = train_selector(self.source, name, labelled, seed, mesh)

    def _acquire_labels(
        self, name: str, series: Series, size: int, seed: int, mesh: Mesh
    ) -> list[Record]:
        if series.rule is None:
            return self.get_uniform_labels(size, seed)
        if not series.uses_selector:
            return self.source.acquire_labels(name, series.rule, size, seed)
        selector = self._selectors[seed]
        return run_active_learning(self.source, selector, name, series.rule, size, seed, mesh)

    def _count_labels(self, samples: Sequence[Record]) -> dict[str, float]:
        recipe, problem_count = self.config.prm, len(self.study.train_problems)
        step_count = sum(
            len(list_labelled_steps(sample, recipe.neutral_label, recipe.train_after_first_error))
            for sample in samples
        )
        distinct = {(get_problem_id(sample), *sample["steps"]) for sample in samples}
        return {
            "solutions": len(samples) / problem_count,
            "distinct_solutions": len(distinct) / problem_count,
            "steps": step_count / problem_count,
            "wrong_answer_share": float(np.mean([not sample["is_correct"] for sample in samples])),
        }

    def _run_student(
        self, series_name: str, series: Series, size: int, seed: int, mesh: Mesh
    ) -> tuple[Curves, dict[str, float]]:
        name = f"{series_name}-{self._get_label_cost(series, size)}-seed{seed}"
        samples = self._acquire_labels(name, series, size, seed, mesh)
        train_student = functools.partial(self.study.train_student, name, seed=seed, mesh=mesh)
        match series.supervision:
            case "steps":
                model = train_student("prm", samples)
            case "shuffled_steps":
                shuffled = shuffle_ratings(samples, seed)
                model = train_student("prm", shuffled, train_after_first_error=True)
            case "teacher_outcome":
                outcomes = [s | {"is_correct": -1 not in s["ratings"]} for s in samples]
                model = train_student("orm", outcomes)
            case "final_answer":
                model = train_student("orm", samples)
        return self.evaluator.evaluate_model(model, mesh), self._count_labels(samples)

    def run_students(self, all_series: Mapping[str, Series]) -> Grid:
        mesh, side_by_side = self.study.run.mesh, self.config.side_by_side
        log_message("Labelling uniform samples, and training a selector for each seed")
        prepare_seed = functools.partial(self._prepare_seed, list(all_series.values()))
        seed_jobs = [functools.partial(prepare_seed, seed) for seed in self.seeds]
        run_jobs("selectors", seed_jobs, mesh, side_by_side)

        cells = [(name, size) for name in all_series for size in sorted(set(self.config.sizes))]
        jobs = [
            functools.partial(self._run_student, name, all_series[name], size, seed)
            for name, size in cells
            for seed in self.seeds
        ]
        log_message(f"Training and testing {len(jobs)} reward models")
        results = iter(run_jobs("reward models", jobs, mesh, side_by_side))
        grid = {}
        for name, size in cells:
            curves, counts = zip(*(next(results) for _ in self.seeds), strict=True)
            grid[name, self._get_label_cost(all_series[name], size)] = Cell(
                {key: np.stack([c[key] for c in curves], axis=1) for key in curves[0]},
                {key: float(np.mean([c[key] for c in counts])) for key in counts[0]},
            )
        return grid
