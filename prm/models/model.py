"""A model in memory: its weights on a mesh, and all that is needed to use them."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from prm.data.tokenizer import Encoded, TextFormat, Tokenizer, encode_solutions
from prm.errors import UserError
from prm.models import sharding
from prm.models.decoder import Decoder, Params, init_weight
from prm.models.shape import ModelConfig

if TYPE_CHECKING:
    from prm.inference.reward import SolutionScore

CLASS_NAMES = {2: ("negative", "positive"), 3: ("negative", "neutral", "positive")}


@dataclasses.dataclass(frozen=True, eq=False)
class ModelMetadata:
    """Everything about a model but its weights."""

    shape: ModelConfig
    tokenizer: Tokenizer
    layout: TextFormat
    objective: str = "lm"  # lm, generator, orm or prm
    seen: frozenset[str] = frozenset()  # Fingerprints of the problems that it was trained on.

    def encode(self, solutions: Iterable[tuple[str, Sequence[str]]]) -> list[Encoded]:
        return encode_solutions(self.tokenizer, self.layout, solutions)


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    spec: ModelMetadata
    params: Params
    mesh: Mesh

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.spec.shape, self.mesh, self.params["embedding"].dtype)

    def score_solution(self, problem: str, solution: str | Sequence[str]) -> SolutionScore:
        """Returns a reward model's `solution_score` and `step_scores` for text or for steps."""
        from prm.inference.reward import score_solution

        return score_solution(self, problem, solution)


def describe_non_finite_output(model: Model) -> str:
    """Returns an error message that names the weight at fault, if there is one."""
    names = (name for name, weight in model.params.items() if not jnp.isfinite(weight).all())
    cause = (
        f"its weight {name} has NaN or infinity" if (name := next(names, None)) else "it overflows"
    )
    return f"the model's outputs are not finite: {cause}"


def resolve_dtype(name: str) -> Any:
    """`auto` is float32 on a CPU and bfloat16 elsewhere."""
    if name not in ("auto", "float32", "bfloat16"):
        raise UserError(f"dtype is {name!r}; choose auto, float32 or bfloat16")
    automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(automatic if name == "auto" else name)


@functools.cache
def _make_initialiser(shape: ModelConfig, mesh: Mesh, names: tuple[str, ...]) -> Any:
    abstract = sharding.make_abstract_weights(shape, mesh, jnp.float32)

    def initialise(seed: jax.Array) -> Params:
        keys = {n: jax.random.fold_in(jax.random.key(seed), zlib.crc32(n.encode())) for n in names}
        return {name: init_weight(name, keys[name], abstract[name].shape) for name in names}

    return jax.jit(initialise, out_shardings={name: abstract[name].sharding for name in names})


def init_missing_params(shape: ModelConfig, mesh: Mesh, seed: int, kept: Params) -> Params:
    """The shape's weights: those in `kept`, and the rest fresh, created already sharded."""
    missing = tuple(name for name in shape.weights() if name not in kept)
    weights = kept | _make_initialiser(shape, mesh, missing)(seed % 2**31)
    return {name: weights[name] for name in shape.weights()}
