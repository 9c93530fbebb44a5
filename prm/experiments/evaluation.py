"""Best-of-N on a study's test pool, for reward models and for the baselines."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath
from jax.sharding import Mesh

from prm import files, settings
from prm.analysis.evaluate import compute_answer_classes, summarise_curves
from prm.analysis.ranking import compute_best_of_n, compute_vote_accuracy
from prm.analysis.scoring_rules import compute_log_score
from prm.config_schema import StudyConfig
from prm.data.jsonl import Record
from prm.data.records import get_final_answer
from prm.experiments.pool import ProblemSamples
from prm.experiments.run import fingerprint_function
from prm.experiments.study import Study

Curves = dict[str, np.ndarray]  # By metric; the last axis is N.
_N_VALUES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


class Evaluator:
    def __init__[ConfigType: StudyConfig](self, study: Study[ConfigType]) -> None:
        config = study.config
        self.study, self.config, self.pool = study, config, study.build_pool("test")
        max_n = config.test_pool_size or config.best_of
        self.n_values = sorted({n for n in _N_VALUES if n <= max_n} | {config.best_of})
        self.best_of_index = self.n_values.index(config.best_of)
        self.checker = settings.import_function(config.checker) if config.checker else None
        self._flawless_masks: dict[str, np.ndarray] = {}

    def _expand_to_slots(
        self, problem: ProblemSamples, values: np.ndarray, unfinished_value: float = 0.0
    ) -> np.ndarray:
        """Maps values of distinct solutions to samples. Missing samples count as unfinished."""
        expanded = np.where(problem.finished_mask, values, unfinished_value)
        expanded = expanded[problem.inverse_indices]
        missing_count = max(0, self.config.test_pool_size - len(expanded))
        return np.pad(expanded, (0, missing_count), constant_values=unfinished_value)

    def _compute_curves(self, problem: ProblemSamples, log_scores: np.ndarray) -> Curves:
        credits = {"accuracy": problem.correct_mask}
        if self.checker:
            if problem.problem_id not in self._flawless_masks:
                mask = [-1 not in sample["ratings"] for sample in self.checker(problem.distinct)]
                self._flawless_masks[problem.problem_id] = np.array(mask)
            credits["all_steps_right"] = self._flawless_masks[problem.problem_id]
        scores = self._expand_to_slots(problem, log_scores, -np.inf)
        return {
            metric: compute_best_of_n(scores, self._expand_to_slots(problem, credit), self.n_values)
            for metric, credit in credits.items()
        }

    def _run_stage(
        self,
        name: str,
        method_key: Mapping[str, object],
        compute_curves: Callable[[int], Iterable[Curves]],
    ) -> Curves:
        """Returns each metric as [test problem, N]."""

        def compute_shard(index: int) -> Iterator[Record]:
            for curves in compute_curves(index):
                yield {metric: curve.tolist() for metric, curve in curves.items()}

        cache_key = {
            **method_key,
            "pool": self.pool.stage.fingerprint,
            "n": self.n_values,
            "checker": fingerprint_function(self.config.checker),
        }
        run, shard_count = self.study.run, self.pool.shard_count
        rows = list(
            run.run_stage(f"test/{name}", cache_key, shard_count, compute_shard).read_rows()
        )
        return {metric: np.array([row[metric] for row in rows]) for metric in rows[0]}

    def evaluate_model(
        self, source: files.PathLike, mesh: Mesh | None = None, name: str = ""
    ) -> Curves:
        """Returns `accuracy`, and `all_steps_right` if there is a checker.

        A model with a `name` is not a student, so it may have its own tokenizer.
        """
        load_model = self.study.make_loader(source, mesh)

        def compute_curves(index: int) -> Iterator[Curves]:
            scores = self.pool.score_shard(index, load_model(), is_student=not name)
            for problem, problem_scores in zip(self.pool.load_shard(index), scores, strict=True):
                yield self._compute_curves(problem, problem_scores.solution_logs)

        method_key = self.study.describe_model(source)
        return self._run_stage(name or epath.Path(source).name, method_key, compute_curves)

    def evaluate_stored_scores(self, name: str) -> Curves:
        """Ranks by the product of the step scores that the pool's rows carry."""

        def compute_curves(index: int) -> Iterator[Curves]:
            for problem in self.pool.load_shard(index):
                logs = [
                    compute_log_score(sample.get("rating_probs") or ())
                    for sample in problem.distinct
                ]
                # A finished solution with a score of 0 still ranks above an unfinished one.
                yield self._compute_curves(problem, np.nan_to_num(logs))

        return self._run_stage(name, {"model": "stored scores"}, compute_curves)

    def evaluate_baselines(self) -> Curves:
        """Returns `majority`, `oracle` and `one_sample`, which need no reward model."""

        def compute_curves(index: int) -> Iterator[Curves]:
            for seed, problem in enumerate(self.pool.load_shard(index)):
                correct = self._expand_to_slots(problem, problem.correct_mask)
                answers = [get_final_answer(sample) for sample in problem.distinct]
                classes = self._expand_to_slots(
                    problem, compute_answer_classes(answers, len(answers))
                )
                weights = {"majority": np.ones(len(classes))}
                yield compute_vote_accuracy(
                    classes.astype(int), correct, weights, self.n_values, seed
                ) | {
                    "oracle": compute_best_of_n(correct, correct, self.n_values),
                    "one_sample": np.full(len(self.n_values), correct.mean()),
                }

        return self._run_stage("baselines", {}, compute_curves)

    def summarise_best_of(self, curves: Curves) -> dict[str, Any]:
        """Returns each curve's accuracy and interval at N = `best_of`."""
        return summarise_curves(
            {name: curve[:, self.best_of_index] for name, curve in curves.items()}
        )
