"""Selects solutions from the training pool, and has them labelled."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from prm import files
from prm.analysis.candidates import Candidate, Candidates
from prm.analysis.selection import find_rule, make_problem_rng
from prm.config_schema import StudyConfig, SweepConfig
from prm.data.jsonl import Record, read_rows
from prm.data.records import group_by_problem
from prm.experiments.pool import Pool, ProblemSamples
from prm.experiments.study import Study
from prm.stages import Stage


class Labeller(NamedTuple):
    label_samples: Callable[[Sequence[Record]], Iterable[Record]]
    cache_key: dict[str, object]


def score_pool[ConfigType: StudyConfig](
    study: Study[ConfigType], name: str, pool: Pool, selector: files.PathLike, mesh: Mesh
) -> Stage:
    """Stores the selector's step log scores: one row for each problem."""
    load_selector = study.make_loader(selector, mesh)

    def compute_shard(index: int) -> Iterator[Record]:
        for scores in pool.score_shard(index, load_selector()):
            bounds = itertools.pairwise(scores.step_bounds.tolist())
            yield {"step_logs": [scores.step_logs[start:stop].tolist() for start, stop in bounds]}

    cache_key = study.describe_model(selector) | {"pool": pool.stage.fingerprint}
    return study.run.run_stage(f"scores/{name}", cache_key, pool.shard_count, compute_shard)


def _list_candidates(problem: ProblemSamples, step_logs: Sequence[list[float]]) -> list[Candidate]:
    distinct = [
        Candidate(index, tuple(sample["steps"]), sample["is_correct"], (sum(logs), 0.0), logs)
        for index, (sample, logs) in enumerate(zip(problem.distinct, step_logs, strict=True))
    ]
    indices = problem.inverse_indices
    return [distinct[index] for index in indices[problem.finished_mask[indices]].tolist()]


@functools.lru_cache(maxsize=4)
def load_candidates(
    pool: Pool, shard_index: int, scores_path: files.PathLike | None
) -> list[list[Candidate]]:
    """Returns the finished samples of each problem in a shard, repeats included."""
    problems = pool.load_shard(shard_index)
    if scores_path is None:
        return [_list_candidates(problem, [[]] * len(problem.distinct)) for problem in problems]
    rows = zip(problems, read_rows(scores_path), strict=True)
    return [_list_candidates(problem, row["step_logs"]) for problem, row in rows]


def _list_rank_bounds(max_size: int, first_size: int) -> list[int]:
    """Returns 0, `first_size`, and the larger of 1, 2, 5, 10, ... until `max_size` is reached."""
    bounds = [0, first_size]
    sizes = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    while bounds[-1] < max_size:
        bounds.append(next(size for size in sizes if size > bounds[-1]))
    return bounds


class LabelSource[ConfigType: SweepConfig]:
    """A labelled sample has a `rank`: its order of selection within its problem."""

    def __init__(self, study: Study[ConfigType], labeller: Labeller) -> None:
        self.study, self.config, self.labeller = study, study.config, labeller
        self.pool = study.build_pool("train")
        self._cache_key = labeller.cache_key | {"pool": self.pool.stage.fingerprint}

    def _label_shard(
        self,
        shard_index: int,
        rule: str,
        ranks: range,
        seed: int,
        scores: Stage | None,
        labelled: dict[str, list[Record]],
    ) -> Iterable[Record]:
        problems = self.pool.load_shard(shard_index)
        scores_path = scores.shard_paths[shard_index] if scores else None
        finished = load_candidates(self.pool, shard_index, scores_path)
        candidates = [
            Candidates(
                samples, labelled.get(p.problem_id, []), make_problem_rng(seed, p.problem_id)
            )
            for p, samples in zip(problems, finished, strict=True)
        ]
        chosen = find_rule(rule, self.config.incorrect_fraction).choose(candidates, ranks.stop)
        selected = [
            problem.distinct[index] | {"rank": rank}
            for problem, indices in zip(problems, chosen, strict=True)
            for rank, index in enumerate(indices)
            if rank in ranks
        ]
        return self.labeller.label_samples(selected)

    def acquire_uniform_labels(self, max_size: int, seed: int) -> list[Record]:
        """Labels at least `max_size` random distinct solutions of each problem, if it has so many.

        Ranks are labelled in fixed blocks, so a larger `max_size` only appends shards.
        """
        version1_size = self.config.version1_uniform_size
        rule = "uniform" if version1_size else "distinct"
        bounds = _list_rank_bounds(max_size, version1_size or 1)

        def compute_shard(index: int) -> Iterable[Record]:
            block, shard_index = divmod(index, self.pool.shard_count)
            ranks = range(bounds[block], bounds[block + 1])
            return self._label_shard(shard_index, rule, ranks, seed, None, {})

        cache_key = self._cache_key | {"rule": rule, "seed": seed}
        shard_count = (len(bounds) - 1) * self.pool.shard_count
        name = f"labels/uniform-seed{seed}"
        rows = self.study.run.run_stage(name, cache_key, shard_count, compute_shard).read_rows()
        return list(itertools.chain(*group_by_problem(rows).values()))

    def acquire_labels(
        self,
        name: str,
        rule: str,
        size: int,
        seed: int,
        scores: Stage | None = None,
        labelled: Sequence[Record] = (),
    ) -> list[Record]:
        """Labels the `size` solutions per problem that `rule` selects, none of them `labelled`."""
        labelled_by_problem = group_by_problem(labelled)

        def compute_shard(index: int) -> Iterable[Record]:
            return self._label_shard(index, rule, range(size), seed, scores, labelled_by_problem)

        cache_key = self._cache_key | {
            "rule": rule,
            "incorrect_fraction": self.config.incorrect_fraction,
            "size": size,
            "seed": seed,
            "scores": scores.fingerprint if scores else None,
        }
        run, shard_count = self.study.run, self.pool.shard_count
        return list(
            run.run_stage(f"labels/{name}", cache_key, shard_count, compute_shard).read_rows()
        )
