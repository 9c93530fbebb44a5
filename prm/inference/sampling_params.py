"""The settings of a sampling job. Needs no JAX."""

import dataclasses

from prm.data.tokenizer import PROBLEM
from prm.errors import UserError


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    min_p: float = 0.0  # Tokens less likely than this share of the likeliest are never drawn.
    max_tokens: int = 1024
    stop: tuple[str, ...] = ()
    prompt: str = ""  # Replaces {problem} in the model's own prompt: instructions, or examples.
    slots: int = 0  # Samples written at once; 0 chooses by memory. It changes no sample.

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 <= self.min_p <= 1 and self.max_tokens > 0):
            raise UserError("sampling needs temperature >= 0, 0 <= min_p <= 1 and max_tokens > 0")
        if self.prompt and PROBLEM not in self.prompt:
            raise UserError(f"the prompt must contain {PROBLEM}, where the problem goes")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        object.__setattr__(self, "stop", tuple(filter(None, stop)))
