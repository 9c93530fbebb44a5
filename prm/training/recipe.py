"""The settings of one training run. Needs no JAX."""

import dataclasses
import math

from prm.errors import UserError

DEFAULT_EPOCHS = {"lm": 1, "generator": 1, "orm": 1, "prm": 2}
STEP_LABEL_KEYS = ("neutral_label", "train_after_first_error")
_CHOICES = {
    "optimizer": ("adamw", "muon", "muon_unscaled"),
    "neutral_label": ("positive", "negative"),
    "schedule": ("cosine", "linear", "constant"),
    "dtype": ("auto", "float32", "bfloat16"),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """docs/configs.md describes each key."""

    seed: int = 0
    epochs: float | None = None
    min_steps: int = 0
    max_steps: int | None = None
    batch_size: int = 8
    learning_rate: float = 2e-5
    embedding_rate_scale: float = 1.0
    optimizer: str = "adamw"
    schedule: str = "cosine"
    warmup: float = 0.05
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    lora_rank: int = 0
    dtype: str = "auto"
    separator: str | None = None
    neutral_label: str = "positive"
    train_after_first_error: bool = False
    max_length: int = 0
    row_length: int = 0
    microbatch_rows: int = 0
    recompute: bool | None = None
    log_every: int = 1
    validate_every: int = 200
    checkpoint_steps: int = 0
    checkpoint_minutes: float = 5.0

    def __post_init__(self) -> None:
        for key, value in dataclasses.asdict(self).items():
            positive = key in ("batch_size", "epochs", "log_every", "validate_every", "clip_norm")
            if key in _CHOICES and value not in _CHOICES[key]:
                raise UserError(f"{key} is {value!r}; choose from {', '.join(_CHOICES[key])}")
            if value == math.inf and key not in ("clip_norm", "checkpoint_minutes"):
                raise UserError(f"{key} is {value}; make it finite")
            if isinstance(value, int | float) and not (value > 0 if positive else value >= 0):
                raise UserError(
                    f"{key} is {value}; make it {'above' if positive else 'at least'} 0"
                )
        if self.warmup > 1:
            raise UserError(f"warmup is {self.warmup}; it is a share of the steps, from 0 to 1")
        if self.separator == "":
            raise UserError("separator is empty; give the text that ends a step, such as \\n")

    def check_objective(self, objective: str) -> None:
        for key in STEP_LABEL_KEYS:
            if objective != "prm" and getattr(self, key) != getattr(Recipe, key):
                raise UserError(f"{key} applies to step ratings, so to prm and not to {objective}")

    def check_mesh(self, batch_shards: int) -> None:
        if self.microbatch_rows % batch_shards:
            raise UserError(
                f"microbatch_rows is {self.microbatch_rows}, not divisible by the mesh's"
                f" {batch_shards} batch shards; use a multiple of {batch_shards}, or 0 to choose"
            )

    def should_recompute(self, parameters: int) -> bool:
        """By default, activations are recomputed only for models whose memory needs it."""
        return parameters > 4e8 if self.recompute is None else self.recompute

    def count_examples(self, objective: str, units: int) -> int:
        """Returns `ceil(epochs * units)`, clamped by `min_steps` and `max_steps` batches."""
        drawn = math.ceil((self.epochs or DEFAULT_EPOCHS[objective]) * units)
        drawn = max(drawn, self.min_steps * self.batch_size)
        return drawn if self.max_steps is None else min(drawn, self.max_steps * self.batch_size)

    def get_learning_rate(self, step: int, steps: int) -> float:
        """The learning rate at a step, counted from 0."""
        warmup = round(self.warmup * steps)
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        done = (step - warmup) / (steps - warmup)
        decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.learning_rate * decay[self.schedule]
