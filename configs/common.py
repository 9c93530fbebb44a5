"""Sections that the configs share. `prm.config_schema` has the keys and their defaults."""

import dataclasses
import functools

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from prm.config_schema import MeshConfig, StudyConfig, TrainingConfig, WorldConfig
from prm.errors import UserError
from prm.training.recipe import STEP_LABEL_KEYS, Recipe

SMALL_MODEL = "Qwen/Qwen2.5-Math-1.5B"
LARGE_MODEL = "Qwen/Qwen2.5-Math-7B"
FEW_SHOT = {
    "prompt": r"""Problem: A rectangle has perimeter $26$ and width $4$. What is its area?

The length and the width add up to half the perimeter, which is $13$.

So the length is $13 - 4 = 9$.

The area is $9 \cdot 4 = 36$. The answer is $\boxed{36}$.

Problem: Two fair dice are rolled. What is the probability that their sum is $10$?

There are $6 \cdot 6 = 36$ equally likely outcomes.

The sum is $10$ for $(4, 6)$, $(5, 5)$ and $(6, 4)$.

So the probability is $\frac{3}{36}$. The answer is $\boxed{\frac{1}{12}}$.

Problem: {problem}""",
    "stop": ("\nProblem:",),
}
_OPTIONAL_RECIPE_KEYS = {"epochs": float, "max_steps": int, "separator": str, "recompute": bool}
_SAMPLER_KEYS = ("generator", "sampling", "grader", "shard_problems", "dtype", "samples")


def check_variant(variant: str, *known: str) -> None:
    if variant not in ("", *known):
        raise UserError(f"this config has no variant {variant!r}; it has {', '.join(known)}")


def _make_section(defaults: object) -> ConfigDict:
    """Converts a schema dataclass. Keys that are None are omitted, except in a recipe."""
    section = ConfigDict()
    for key, value in vars(defaults).items():
        if dataclasses.is_dataclass(value):
            section[key] = _make_section(value)
        elif value is not None:
            section[key] = value
        elif isinstance(defaults, Recipe):
            section[key] = placeholder(_OPTIONAL_RECIPE_KEYS[key])
    return section


def make_recipe(**changes: object) -> ConfigDict:
    return _make_section(Recipe(**changes))  # type: ignore[arg-type]


def make_mesh_section() -> ConfigDict:
    return _make_section(MeshConfig())


def make_training(
    objective: str, model: str, data: tuple[str, ...], samples: int = 0, **recipe_changes: object
) -> ConfigDict:
    """An experiment that trains one model; with `samples`, on a generator's fresh solutions."""
    config = _make_section(TrainingConfig(objective="lm", model=model, data=data, samples=samples))
    config.objective = objective
    config.train = make_recipe(**recipe_changes)
    if not samples:
        for key in _SAMPLER_KEYS:
            del config[key]
    return config


def make_prm800k_training(model: str) -> ConfigDict:
    config = make_training(
        "prm", model, ("tfds:prm800k",), batch_size=256, learning_rate=1e-5, row_length=2048
    )
    config.validation = ("tfds:prm800k:test",)
    config.sizing = ConfigDict({"examples": 100_000, "tokens": 700})
    return config


def _set_recipe(config: ConfigDict, section: ConfigDict, name: str, /, **changes: object) -> None:
    """Sets a recipe whose seed the experiment chooses, and whose dtype follows `config.dtype`."""
    recipe = make_recipe(**changes)
    del recipe["seed"]
    if name != "prm":
        for key in STEP_LABEL_KEYS:
            del recipe[key]
    recipe.dtype = config.get_oneway_ref("dtype")
    del section[name]
    section[name] = recipe


def set_student_recipes(config: ConfigDict, **changes: object) -> None:
    """Gives the PRM and the ORM the same recipe."""
    for objective in ("prm", "orm"):
        if objective in config:
            _set_recipe(config, config, objective, **changes)


def make_study(defaults: StudyConfig, name: str, variant: str) -> ConfigDict:
    config = _make_section(defaults)
    config.preset = f"{name}:{variant}"
    set_student_recipes(config, batch_size=defaults.prm.batch_size)
    return config


def use_world(config: ConfigDict, is_smoke: bool) -> ConfigDict:
    """Points a study at the embedded arithmetic world."""
    config.prepare = "prm.world.build:build_world"
    config.checker = "prm.world.arithmetic:check_steps"
    config.caveat = (
        "These are tiny models in an arithmetic world that was built to have the paper's premise."
        " Its multiplier belongs to that world, and is no estimate for MATH."
    )
    config.side_by_side = True
    config.shard_problems = 150
    config.test_pool_size = 500
    config.dtype = "float32"
    world = config.world = _make_section(WorldConfig())
    config.sampling.min_p = 0.02  # Removes the generator's own noise, and keeps the text's errors.
    config.sampling.max_tokens = 2 * world.get_oneway_ref("max_operations") + 4
    muon = {"optimizer": "muon", "schedule": "linear", "log_every": 50}
    pretraining = {"batch_size": 64, "learning_rate": 1e-2, "embedding_rate_scale": 3.0}
    set_world_recipe = functools.partial(_set_recipe, config, world, **muon)
    set_world_recipe("base", **pretraining)
    set_world_recipe("teacher_base", **pretraining, max_steps=1000)
    set_world_recipe("generator", batch_size=32, learning_rate=2e-4)
    set_world_recipe("teacher", batch_size=64, learning_rate=4e-3, epochs=2.0)
    min_steps = 10 if is_smoke else 400
    set_student_recipes(
        config, **muon, batch_size=32, learning_rate=2e-3, epochs=1.5, min_steps=min_steps
    )
    # The longest solution fills a row. Short ones share rows, so a step has little padding.
    row_length = 3 * world.get_oneway_ref("max_operations") + 6
    students = [config[objective] for objective in ("prm", "orm") if objective in config]
    for recipe in (world.base, world.teacher_base, world.generator, world.teacher, *students):
        recipe.row_length = row_length
    if is_smoke:
        world.update({"documents": 16_000, "max_operations": 4})
        world.problems.update({"train": 24, "test": 24, "teacher": 200})
        world.teacher_base.max_steps = world.teacher.max_steps = 60
        config.update({"pool_size": 40, "test_pool_size": 40, "best_of": 20, "shard_problems": 10})
    return config
