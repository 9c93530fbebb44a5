"""Generates the world's problems and trains its models: the inputs of an experiment."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath
from jax.sharding import Mesh

from prm import hosts
from prm.config_schema import ModelSize, StudyConfig, SweepConfig, WorldConfig
from prm.data.jsonl import Record, write_rows
from prm.data.records import grade
from prm.data.tokenizer import TextFormat, Tokenizer
from prm.errors import UserError
from prm.inference.sample import sample
from prm.models import store
from prm.models.model import Model, ModelMetadata, init_missing_params
from prm.models.shape import ModelConfig
from prm.progress import log_message
from prm.training.loop import train
from prm.training.recipe import Recipe
from prm.training.sweep import run_jobs
from prm.world import arithmetic
from prm.world.corpus import Corpus, train_tokenizer

_MAX_DUPLICATE_DRAWS = 1000


def _cycle_operation_counts(world: WorldConfig) -> Iterator[int]:
    return itertools.cycle(range(world.min_operations, world.max_operations + 1))


def _generate_distinct_problems(world: WorldConfig) -> Iterator[Record]:
    rng = np.random.default_rng([world.seed, 0])
    texts: set[str] = set()
    for operation_count in _cycle_operation_counts(world):
        for _ in range(_MAX_DUPLICATE_DRAWS):
            problem = arithmetic.sample_problem(rng, operation_count)
            if problem["problem"] not in texts:
                break
        else:
            raise UserError(
                f"world.min_operations={world.min_operations} allows too few distinct problems;"
                " raise it, or lower world.problems"
            )
        texts.add(problem["problem"])
        yield {"unique_id": f"world/{len(texts)}"} | problem


def _init_model(tokenizer: Tokenizer, size: ModelSize, mesh: Mesh, seed: int) -> Model:
    shape = ModelConfig(
        vocabulary=tokenizer.size,
        width=size.width,
        layers=size.layers,
        heads=size.heads,
        kv_heads=size.heads,
        head_width=size.width // size.heads,
        mlp_width=2 * size.width,
        context=512,
    )
    layout = TextFormat(separator=arithmetic.SEPARATOR, end_ids=(tokenizer.special_tokens["</s>"],))
    return Model(
        ModelMetadata(shape, tokenizer, layout), init_missing_params(shape, mesh, seed, {}), mesh
    )


class _WorldBuilder:
    def __init__(
        self, config: StudyConfig, world: WorldConfig, run_directory: epath.Path, mesh: Mesh
    ) -> None:
        self.config, self.world, self.mesh = config, world, mesh
        self.run_directory, self.models = run_directory, run_directory / "models"
        problems = _generate_distinct_problems(world)
        self.splits = {
            split: list(itertools.islice(problems, getattr(world.problems, split)))
            for split in ("test", "train", "teacher")
        }

    def write_problems(self) -> None:
        for split, problems in self.splits.items():
            path = self.run_directory / "problems" / f"{split}.jsonl"
            if hosts.is_primary_process() and not path.exists():
                write_rows(problems, path)
        hosts.sync_processes()

    def _get_recipe(self, name: str) -> Recipe:
        return dataclasses.replace(getattr(self.world, name), seed=self.world.seed)

    def pretrain_models(self, names: Sequence[str]) -> None:
        world = self.world
        if not (missing := [name for name in names if not store.is_saved(self.models / name)]):
            return
        log_message("Pretraining the base models")
        corpus = Corpus(world.habits, np.random.default_rng([world.seed, 1]))
        test_problems = {problem["problem"] for problem in self.splits["test"]}
        documents = []
        for operation_count in itertools.islice(_cycle_operation_counts(world), world.documents):
            problem, text = corpus.sample_document(operation_count)
            if problem not in test_problems:
                documents.append({"text": text})
        tokenizer = train_tokenizer(corpus, [document["text"] for document in documents[:2000]])

        def pretrain_model(name: str, mesh: Mesh) -> None:
            untrained = self.run_directory / "stages" / f"untrained_{name}"
            if not store.is_saved(untrained):
                size = getattr(world, f"{name}_size")
                store.save_model(_init_model(tokenizer, size, mesh, world.seed), untrained)
            train("lm", documents, untrained, self.models / name, self._get_recipe(name), mesh)

        jobs = [functools.partial(pretrain_model, name) for name in missing]
        run_jobs("pretraining", jobs, self.mesh, self.config.side_by_side)

    def _sample_solutions(self, source: str | epath.Path, n: int) -> Iterator[Record]:
        model = store.load_model(source, self.config.dtype)
        problems = self.splits["teacher"]
        return grade(sample(model, problems, n, self.world.seed, self.config.sampling))

    def train_generator(self) -> None:
        base, output_directory = self.models / "base", self.models / "generator"
        if not store.is_saved(output_directory):
            log_message("Fine-tuning the generator on its own samples that have the correct answer")
            samples = self._sample_solutions(base, self.world.generator_samples)
            correct = [sample for sample in samples if sample["is_correct"]]
            recipe = self._get_recipe("generator")
            train("generator", correct, base, output_directory, recipe, self.mesh)

    def train_teacher(self) -> None:
        base, output_directory = self.models / "teacher_base", self.models / "teacher"
        if not store.is_saved(output_directory):
            log_message("Training the teacher on the exact checker's labels")
            generator = self.config.generator or self.models / "generator"
            samples = self._sample_solutions(generator, self.world.teacher_samples)
            rated = list(arithmetic.check_steps(samples))
            train("prm", rated, base, output_directory, self._get_recipe("teacher"), self.mesh)


def build_world(config: StudyConfig, run_directory: epath.Path, mesh: Mesh) -> dict[str, str]:
    """Builds the inputs that `config` leaves empty, and returns their paths by config key."""
    if config.world is None:
        raise UserError(f"prepare={config.prepare} needs the config's `world` section")
    builder = _WorldBuilder(config, config.world, run_directory, mesh)
    builder.write_problems()
    needs_teacher = isinstance(config, SweepConfig) and not config.teacher
    base_names = ["teacher_base"] if needs_teacher else []
    if not (config.base and config.generator):
        base_names.append("base")
    builder.pretrain_models(base_names)
    if not config.generator:
        builder.train_generator()
    inputs = {name: builder.models / name for name in ("base", "generator")}
    if needs_teacher:
        builder.train_teacher()
        inputs["teacher"] = builder.models / "teacher"
    for split in ("train", "test"):
        inputs[f"{split}_problems"] = run_directory / "problems" / f"{split}.jsonl"
    return {key: str(path) for key, path in inputs.items() if not getattr(config, key)}
