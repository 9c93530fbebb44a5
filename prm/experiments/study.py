"""What the experiments on labels share: the split of the problems, the pools and the students."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
from etils import epath
from jax.sharding import Mesh

from prm import files, settings
from prm.config_schema import CollectConfig, StudyConfig
from prm.data.formats import Sources, read_problems, read_samples
from prm.data.jsonl import Record
from prm.data.records import fingerprint_problem, get_problem_id, group_by_problem
from prm.errors import UserError
from prm.experiments.pool import Pool, import_pool, sample_pool
from prm.experiments.run import Run
from prm.models import sharding, store
from prm.models.model import Model
from prm.progress import log_message
from prm.training.loop import train


def check_study(config: StudyConfig) -> None:
    if config.preset.startswith("figure4_pool") and not config.pool_path:
        raise UserError("pool_path is not set; pass --config.pool_path=FILE")
    if not config.pool_path:
        for key in ("pool_size", "test_pool_size", "best_of"):
            if not getattr(config, key):
                raise UserError(f"{key} must be at least 1")
    if config.best_of > config.test_pool_size > 0:
        raise UserError(
            f"best_of is {config.best_of}, but test_pool_size is {config.test_pool_size};"
            " lower the first or raise the second"
        )
    for name in filter(None, (config.checker, config.grader, config.prepare)):
        settings.import_function(name)
    required_keys = []
    if not (isinstance(config, CollectConfig) and config.selector):
        required_keys.append("base")
    if not (config.pool_path or (config.train_pool and config.test_pool)):
        required_keys += ["generator", "train_problems"]
    for key in required_keys:
        if not (config.prepare or getattr(config, key)):
            raise UserError(f"{key} is not set; pass --config.{key}=...")


def _read_distinct_problems(sources: Sources, max_count: int) -> list[Record]:
    problems = [rows[-1] for rows in group_by_problem(read_problems(sources)).values()]
    return problems[: max_count or None]


def _get_fingerprint(problem: Record) -> str:
    return fingerprint_problem(problem["problem"])


def split_problems(config: StudyConfig) -> tuple[list[Record], list[Record]]:
    """Returns the training problems and the test problems."""
    train_source = config.pool_path or config.train_pool or config.train_problems
    problems = _read_distinct_problems(train_source, config.max_train_problems)
    if test_source := config.test_pool or config.test_problems:
        return problems, _read_distinct_problems(test_source, config.max_test_problems)
    fingerprints = sorted(set(map(_get_fingerprint, problems)))
    held_out = set(fingerprints[: max(1, round(config.test_share * len(fingerprints)))])
    if len(held_out) == len(fingerprints):
        raise UserError("no problem is left for training; give more, or lower test_share")
    return (
        [problem for problem in problems if _get_fingerprint(problem) not in held_out],
        [problem for problem in problems if _get_fingerprint(problem) in held_out],
    )


class Study[ConfigType: StudyConfig]:
    def __init__(self, config: ConfigType, run: Run) -> None:
        self.config, self.run = config, run
        self.train_problems, self.test_problems = split_problems(config)
        self._check_leak(map(_get_fingerprint, self.train_problems), "among the training problems")
        self._check_inputs()

    def _check_inputs(self) -> None:
        """Finds now what would otherwise fail, or mislead, hours later."""
        config = self.config
        for key, source in settings.list_input_paths(dataclasses.asdict(config)).items():
            if key.endswith("_pool"):
                size_key = "pool_size" if key == "train_pool" else "test_pool_size"
                size = getattr(config, size_key)
                max_count = max(
                    collections.Counter(map(get_problem_id, read_samples(source))).values()
                )
                if max_count != size:
                    raise UserError(
                        f"{source} has up to {max_count} samples per problem, not {size};"
                        f" pass --config.{size_key}={max_count}"
                    )
            elif settings.is_model_key(key):
                spec = store.load_spec(source)
                self._check_leak(spec.seen, f"seen in training by {key}")
                if key in ("teacher", "labelling_model", "selector") and spec.objective != "prm":
                    raise UserError(f"{key} must be a PRM, but {source} is {spec.objective}")
                if key in ("base", "selector") and not config.side_by_side:
                    sharding.check_heads(spec.shape, self.run.mesh.shape["tensor"])

    def _check_leak(self, fingerprints: Iterable[str], description: str) -> None:
        known = set(fingerprints)
        if leaked := [p for p in self.test_problems if _get_fingerprint(p) in known]:
            example = leaked[0]["problem"][:60]
            raise UserError(f"{len(leaked)} test problems are {description}, such as {example!r}")

    def build_pool(self, split: str) -> Pool:
        """Imports or samples the pool of `split`, which is `train` or `test`."""
        config, name = self.config, f"{split}_pool"
        problems = self.train_problems if split == "train" else self.test_problems
        if source := getattr(config, name) or config.pool_path:
            return import_pool(self.run, config, name, problems, source)
        size = config.pool_size if split == "train" else config.test_pool_size
        log_message(f"Sampling {size} solutions to each of {len(problems)} {split} problems")
        return sample_pool(self.run, config, name, problems, size, config.seed)

    def make_loader(self, source: files.PathLike, mesh: Mesh | None = None) -> Callable[[], Model]:
        """Defers loading a model, which a resumed run may never need."""
        devices = list(mesh.devices.flat) if mesh and jax.process_count() == 1 else None
        return functools.cache(lambda: store.load_model(source, self.config.dtype, devices=devices))

    def describe_model(self, source: files.PathLike) -> dict[str, object]:
        """Returns the part of a cache key that a model's scores depend on."""
        return {"model": self.run.fingerprint_model(str(source)), "dtype": self.config.dtype}

    def train_student(
        self,
        name: str,
        objective: str,
        records: Sequence[Record],
        seed: int,
        mesh: Mesh,
        base: str = "",
        **recipe_changes: object,
    ) -> epath.Path:
        """Trains a reward model from `base` or `config.base`, unless it is saved already."""
        output_directory = self.run.directory / "models" / name
        if not store.is_saved(output_directory):
            recipe = getattr(self.config, objective)
            recipe = dataclasses.replace(recipe, seed=seed, **recipe_changes)
            train(objective, records, base or self.config.base, output_directory, recipe, mesh)
        return output_directory
