"""The keys, types and defaults of each experiment's config. docs/configs.md describes them."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

import msgspec

from prm.analysis import PAPER_INCORRECT_FRACTION, TEACHER_THRESHOLD
from prm.errors import UserError
from prm.inference.sampling_params import Sampling
from prm.training.recipe import Recipe

Count = Annotated[int, msgspec.Meta(ge=0)]
PositiveCount = Annotated[int, msgspec.Meta(ge=1)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
OpenFraction = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Paths = str | tuple[str, ...]

PAPER_SIZES = (1, 2, 5, 10, 20, 50, 100, 200)
PAPER_SERIES = ("process_active", "process", "outcome_teacher", "outcome_answer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: int = 1
    fsdp: int = -1
    tensor: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizing:
    """Approximate counts, for the chip-hours of `prm plan`."""

    examples: Count = 0
    tokens: Count = 0
    train_problems: Count = 0
    test_problems: Count = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ErrorRates:
    misconception_fraction: Fraction = 0.43
    misconception_logit_mean: float = 0.0
    misconception_logit_spread: float = 0.7
    slip_rate: Fraction = 0.35
    repeat_slip_rate: Fraction = 0.7


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProblemCounts:
    train: PositiveCount = 100
    test: PositiveCount = 150
    teacher: PositiveCount = 2000


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSize:
    width: PositiveCount = 64
    layers: PositiveCount = 2
    heads: PositiveCount = 4

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise UserError(f"width={self.width} must be a multiple of 2 x heads={self.heads}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorldConfig:
    seed: Count = 0
    min_operations: PositiveCount = 3
    max_operations: PositiveCount = 8
    documents: PositiveCount = 96_000
    problems: ProblemCounts = ProblemCounts()
    habits: ErrorRates = ErrorRates()
    base_size: ModelSize = ModelSize()
    teacher_base_size: ModelSize = ModelSize(width=96)
    base: Recipe = Recipe()
    teacher_base: Recipe = Recipe()
    generator_samples: PositiveCount = 4
    generator: Recipe = Recipe()
    teacher_samples: PositiveCount = 20
    teacher: Recipe = Recipe()

    def __post_init__(self) -> None:
        if self.min_operations > self.max_operations:
            raise UserError(
                f"min_operations={self.min_operations} is above"
                f" max_operations={self.max_operations}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentConfig:
    experiment: str
    preset: str = ""  # The shipped config that this one started from, as NAME:VARIANT.
    explicit_keys: tuple[str, ...] = ()  # Those of a preset that were set by `--config.KEY`.
    mesh: MeshConfig = MeshConfig()
    sizing: Sizing | None = None
    generator: str = ""
    sampling: Sampling = Sampling()
    grader: str = ""
    shard_problems: PositiveCount = 16
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig(ExperimentConfig):
    """Trains one model on `data`, or on `samples` fresh solutions to each of its problems."""

    experiment: str = "train"
    objective: Literal["lm", "generator", "orm", "prm"]
    model: str = ""
    data: Paths = ()
    validation: Paths = ()
    exclude: Paths = ()
    samples: Count = 0
    train: Recipe = Recipe()


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(ExperimentConfig):
    """Acquires labels, trains students on them, and evaluates those by best-of-N."""

    seed: Count = 0
    prepare: str = ""
    world: WorldConfig | None = None
    caveat: str = ""
    checker: str = ""
    base: str = ""
    train_problems: Paths = ""
    test_problems: Paths = ""
    test_share: OpenFraction = 0.1
    max_train_problems: Count = 0
    max_test_problems: Count = 0
    pool_path: str = ""
    train_pool: str = ""
    test_pool: str = ""
    # With `pool_path`, 0 takes each of these three from the file.
    pool_size: Count = 1000
    test_pool_size: Count = 1000
    best_of: Count = 500
    threshold: OpenFraction = TEACHER_THRESHOLD
    prm: Recipe = Recipe(batch_size=128)
    side_by_side: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(StudyConfig):
    """Trains a student for each series, size and seed."""

    teacher: str = ""
    teacher_training: TrainingConfig | None = None
    calibration: Paths = ""
    sizes: tuple[PositiveCount, ...] = PAPER_SIZES
    seeds: PositiveCount = 3
    rounds: PositiveCount = 1
    incorrect_fraction: Fraction = PAPER_INCORRECT_FRACTION
    selector_samples_per_problem: PositiveCount = 1
    # Set by the migration of a version 1 run, whose uniform labels had repeats: its largest size.
    version1_uniform_size: Count | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Figure4Config(SweepConfig):
    experiment: str = "figure4"
    series: tuple[str, ...] = PAPER_SERIES
    orm: Recipe = Recipe(batch_size=128)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectionConfig(SweepConfig):
    experiment: str = "selection"
    rules: tuple[str, ...] = ("uncertain", "diverse", "departures", "coverage")
    recommended: str = "departures"
    target_size: PositiveCount = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class PeopleConfig:
    """The arguments of `label_by_people`. `instructions` is the text itself."""

    labellers: int | tuple[str, ...] = 1
    gold: str = ""
    instructions: str = ""
    overlap: Fraction = 0.0
    screening: int | None = None
    quality_share: float | None = None
    lease_minutes: float | None = None
    host: str = "127.0.0.1"
    port: int = 8642


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollectConfig(StudyConfig):
    experiment: str = "collect"
    generations: PositiveCount = 10
    budget: PositiveCount = 1400
    most_per_problem: Count = 2
    selector: str = ""
    labels: Paths = ()
    labeller: Literal["checker", "teacher", "rollouts", "people"] = "checker"
    labelling_model: str = ""
    rollouts: PositiveCount = 8
    people: PeopleConfig = PeopleConfig()


SCHEMAS: dict[str, type[ExperimentConfig]] = {
    "figure4": Figure4Config,
    "selection": SelectionConfig,
    "collect": CollectConfig,
    "train": TrainingConfig,
}


def list_recipes(section: object, prefix: str = "") -> Iterator[tuple[str, Recipe]]:
    """Yields every training recipe in a parsed config, with its key."""
    for key, value in vars(section).items():
        if isinstance(value, Recipe):
            yield prefix + key, value
        elif dataclasses.is_dataclass(value):
            yield from list_recipes(value, f"{prefix}{key}.")


def format_unknown_key(key: str, known_keys: Sequence[str]) -> str:
    matches = difflib.get_close_matches(key, known_keys, 1, 0.7)
    matches = matches or [known for known in known_keys if known.endswith(f".{key}")]
    advice = f"did you mean {matches[0]}?" if matches else "docs/configs.md lists the keys"
    return f"unknown config key {key}; {advice}"


def _check_section_keys(schema: type, section: Mapping[str, object], prefix: str = "") -> None:
    annotations = typing.get_type_hints(schema)
    for key, value in section.items():
        if key not in annotations:
            raise UserError(format_unknown_key(prefix + key, [prefix + k for k in annotations]))
        for option in (annotations[key], *typing.get_args(annotations[key])):
            if isinstance(value, Mapping) and dataclasses.is_dataclass(option):
                _check_section_keys(typing.cast(type, option), value, f"{prefix}{key}.")


def check_keys(values: Mapping[str, object]) -> type[ExperimentConfig]:
    """Refuses keys that the schema of `values["experiment"]` lacks, and returns that schema."""
    schema = SCHEMAS.get(str(values.get("experiment")))
    if schema is None:
        raise UserError(f"config.experiment must be one of {', '.join(SCHEMAS)}")
    _check_section_keys(schema, values)
    return schema


def parse_config(values: Mapping[str, object]) -> ExperimentConfig:
    """Validates nested config values, and fills in the defaults of absent keys."""
    schema = check_keys(values)
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise UserError(re.sub(r"(?s)(.*) - at `\$(.*)`$", r"config\2: \1", str(error))) from None
