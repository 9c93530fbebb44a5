"""A graded pool of samples on disk, in shards of whole problems."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prm import files, settings
from prm.config_schema import ExperimentConfig
from prm.data.formats import read_samples
from prm.data.jsonl import Record, copy_with_fields, read_rows
from prm.data.records import (
    get_final_answer,
    get_problem_id,
    get_steps,
    grade,
    group_by_problem,
    is_cut_off,
    is_finished,
)
from prm.experiments.run import Run, fingerprint_function
from prm.inference import score
from prm.inference.sample import sample
from prm.models import store
from prm.models.model import Model
from prm.stages import Stage, is_local_shard


@dataclasses.dataclass(frozen=True)
class ProblemSamples:
    """One problem's samples. A repeated solution is stored and scored once."""

    problem_id: str
    distinct: list[Record]
    inverse_indices: np.ndarray  # For each sample, its index in `distinct`.

    @functools.cached_property
    def finished_mask(self) -> np.ndarray:
        return np.array([is_finished(sample) for sample in self.distinct])

    @functools.cached_property
    def correct_mask(self) -> np.ndarray:
        return self.finished_mask & [sample["is_correct"] for sample in self.distinct]


class ProblemScores(NamedTuple):
    """Log scores of one problem's distinct solutions."""

    solution_logs: np.ndarray
    step_logs: np.ndarray  # Solution i's are step_logs[step_bounds[i] : step_bounds[i + 1]].
    step_bounds: np.ndarray


def apply_grader(samples: Iterable[Record], grader: str) -> Iterator[Record]:
    """Grades with the `module:function` named by `grader`, or with the built-in grader."""
    if not grader:
        return grade(samples, only_missing=True)
    is_correct = settings.import_function(grader)
    rows = (copy_with_fields(s, answer=get_final_answer(s) or _get_last_step(s)) for s in samples)
    return (
        copy_with_fields(
            s, is_correct=s["answer"] is not None and bool(is_correct(s)), graded_by=grader
        )
        for s in rows
    )


def _get_last_step(sample: Record) -> str | None:
    """Another domain's solutions need not mark their answers as maths does."""
    steps = get_steps(sample)
    return steps[-1] if steps and not is_cut_off(sample) else None


class Pool:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.shard_count = stage, len(stage.shard_paths)
        self.load_shard = functools.lru_cache(maxsize=16)(self._read_shard)
        self._prepared_shards: dict[object, score.PreparedBatch] = {}

    def _read_shard(self, shard_index: int) -> list[ProblemSamples]:
        problems = []
        for key, rows in group_by_problem(read_rows(self.stage.shard_paths[shard_index])).items():
            indices: dict[tuple[str | bool, ...], int] = {}
            distinct: list[Record] = []
            inverse_indices = []
            for row in rows:
                if not (finished := is_finished(row)):
                    # It ranks last and is never labelled, however long it is.
                    row |= {f: [] for f in row if f.endswith(("steps", "ratings", "rating_probs"))}
                    row["text"] = None
                inverse_indices.append(indices.setdefault((*row["steps"], finished), len(indices)))
                if len(indices) > len(distinct):
                    distinct.append(row)
            problems.append(ProblemSamples(key, distinct, np.array(inverse_indices)))
        return problems

    def score_shard(
        self, shard_index: int, model: Model, is_student: bool = False
    ) -> Iterator[ProblemScores]:
        """Scores each problem of a shard. Students share a tokenizer, so they share the packing."""
        problems, cache_key = self.load_shard(shard_index), (shard_index, model.spec.layout)
        prepared = self._prepared_shards.get(cache_key) if is_student else None
        prepared = prepared or score.prepare_batch(
            model.spec, [s for p in problems for s in p.distinct]
        )
        if is_student:
            self._prepared_shards[cache_key] = prepared
        log_probs, bounds = score.compute_step_log_probs(model, prepared), prepared.bounds
        solution_logs = score.compute_log_scores(model.spec.objective, log_probs, bounds)
        step_logs, start = np.logaddexp.reduce(log_probs[:, 1:], axis=-1), 0
        for problem in problems:
            stop = start + len(problem.distinct)
            yield ProblemScores(solution_logs[start:stop], step_logs, bounds[start : stop + 1])
            start = stop


def _describe_shards(config: ExperimentConfig, problems: Sequence[Record]) -> dict[str, object]:
    return {
        "problems": files.hash_json(problems),
        "shard_problems": config.shard_problems,
        "grader": fingerprint_function(config.grader),
    }


def sample_pool(
    run: Run, config: ExperimentConfig, name: str, problems: Sequence[Record], n: int, seed: int
) -> Pool:
    shards = list(itertools.batched(problems, config.shard_problems, strict=False))
    load_generator = functools.cache(lambda: store.load_model(config.generator, config.dtype))

    def compute_shard(index: int) -> Iterator[Record]:
        samples = sample(load_generator(), shards[index], n, seed, config.sampling)
        return apply_grader(samples, config.grader)

    cache_key = _describe_shards(config, problems) | {
        "generator": run.fingerprint_model(config.generator),
        "dtype": config.dtype,
        "n": n,
        "seed": seed,
        **{key: value for key, value in vars(config.sampling).items() if key != "slots"},
    }
    return Pool(run.run_stage(name, cache_key, len(shards), compute_shard))


def import_pool(
    run: Run, config: ExperimentConfig, name: str, problems: Sequence[Record], source: str
) -> Pool:
    """Shards a sample file. Each process reads it once, and keeps its local shards' problems."""
    shards = list(
        itertools.batched(map(get_problem_id, problems), config.shard_problems, strict=False)
    )
    local_ids = {key for index, keys in enumerate(shards) if is_local_shard(index) for key in keys}
    read_local_samples = functools.cache(
        lambda: group_by_problem(s for s in read_samples(source) if get_problem_id(s) in local_ids)
    )

    def compute_shard(index: int) -> Iterator[Record]:
        samples = itertools.chain(*(read_local_samples().pop(key) for key in shards[index]))
        return apply_grader(
            (copy_with_fields(s, steps=get_steps(s)) for s in samples), config.grader
        )

    cache_key = _describe_shards(config, problems) | {"source": run.fingerprint_data(source)}
    return Pool(run.run_stage(name, cache_key, len(shards), compute_shard))
