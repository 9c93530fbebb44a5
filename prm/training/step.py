"""The compiled parts of training. The rate is an argument, so a sweep compiles them once."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from prm.models import sharding
from prm.models.decoder import Decoder, Params
from prm.models.shape import MATRICES
from prm.training.objectives import Batch, compute_loss_totals, compute_validation_totals


class TrainState(NamedTuple):
    params: Params  # The weights being trained, in float32.
    optimizer: Any


class GradientAccumulator(NamedTuple):
    gradients: Params
    totals: jax.Array  # See `compute_loss_totals`.


def is_trained(name: str, lora_rank: int) -> bool:
    return not lora_rank or "_lora_" in name or name.startswith("head")


def _scale_by_shape(update: jax.Array, _: jax.Array | None) -> jax.Array:
    """The factor that `optax.contrib.muon` applies, which optax does not export by itself."""
    fan_in, fan_out = update.shape[-2:]
    return update * math.sqrt(max(1, fan_out / fan_in))


@dataclasses.dataclass(frozen=True)
class Step:
    decoder: Decoder
    optimizer: str = "adamw"
    embedding_rate_scale: float = 1.0
    weight_decay: float = 0.0
    clip_norm: float = 1.0

    @property
    def transform(self) -> optax.GradientTransformation:
        def get_group(name: str) -> str:
            matrix = name.removeprefix("layers/")
            if self.optimizer == "muon":
                matrix = matrix.partition("_lora_")[0]
            return "muon" if matrix in MATRICES and self.optimizer != "adamw" else "adam"

        def get_decay_mask(params: Params) -> dict[str, bool]:
            return {name: not name.endswith(("_norm", "_bias")) for name in params}

        def get_dimension_numbers(params: Params) -> dict[str, optax.contrib.MuonDimensionNumbers]:
            stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
            return jax.tree.map(lambda _: stacked, params)

        muon = optax.contrib.scale_by_muon(weight_dimension_numbers=get_dimension_numbers)
        if self.optimizer == "muon":
            muon = optax.chain(muon, optax.stateless_with_tree_map(_scale_by_shape))
        groups = {"adam": optax.scale_by_adam(b2=0.95), "muon": muon}
        return optax.chain(
            optax.clip_by_global_norm(self.clip_norm),
            optax.partition(groups, lambda params: {name: get_group(name) for name in params}),
            optax.add_decayed_weights(self.weight_decay, get_decay_mask),
        )

    def _constrain_sharding(self, tree: Any) -> Any:
        """Lays each array out like the weight that it is named after."""
        mesh = self.decoder.mesh
        weights = sharding.make_abstract_weights(self.decoder.shape, mesh, jnp.float32)

        def place(path: Any, array: jax.Array) -> jax.Array:
            weight = weights.get(getattr(path[-1], "key", ""))
            layout = weight.sharding if weight else NamedSharding(mesh, PartitionSpec())
            return jax.lax.with_sharding_constraint(array, layout)

        return jax.tree.map_with_path(place, tree)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, params: Params) -> tuple[TrainState, GradientAccumulator]:
        params = jax.tree.map(lambda weight: jnp.array(weight, jnp.float32), params)
        sums = GradientAccumulator(jax.tree.map(jnp.zeros_like, params), jnp.zeros(2))
        return self._constrain_sharding((TrainState(params, self.transform.init(params)), sums))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def accumulate(
        self, sums: GradientAccumulator, params: Params, frozen: Params, batch: Batch
    ) -> GradientAccumulator:
        def loss(params: Params) -> tuple[jax.Array, jax.Array]:
            totals = compute_loss_totals(self.decoder, frozen | params, batch)
            return totals[0], totals

        new = GradientAccumulator(*jax.grad(loss, has_aux=True)(params))
        return self._constrain_sharding(jax.tree.map(jnp.add, sums, new))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def update(
        self, state: TrainState, sums: GradientAccumulator, weight: jax.Array, rate: jax.Array
    ) -> tuple[TrainState, GradientAccumulator, jax.Array]:
        """Also returns emptied sums, and the loss, the accuracy and the gradient's norm."""
        gradients, totals = jax.tree.map(lambda total: total / weight, sums)
        updates, optimizer = self.transform.update(gradients, state.optimizer, state.params)
        scales = dict.fromkeys(["embedding", "unembedding"], self.embedding_rate_scale)
        params = {k: v - rate * scales.get(k, 1) * updates[k] for k, v in state.params.items()}
        metrics = jnp.append(totals, optax.tree.norm(gradients))
        return self._constrain_sharding(
            (TrainState(params, optimizer), jax.tree.map(jnp.zeros_like, sums), metrics)
        )

    @functools.partial(jax.jit, static_argnums=0)
    def evaluate(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return self._constrain_sharding(compute_validation_totals(self.decoder, params, batch))


@jax.jit
def _fold_lora(weight: jax.Array, down: jax.Array, up: jax.Array) -> jax.Array:
    return weight + jnp.matmul(down, up, precision="highest")


def merge_lora(params: Params) -> Params:
    """Float32 weights, with each low-rank pair folded into its matrix."""
    return {
        name: _fold_lora(weight, params[f"{name}_lora_a"], params[f"{name}_lora_b"])
        if f"{name}_lora_a" in params
        else weight.astype(jnp.float32)
        for name, weight in params.items()
        if "_lora_" not in name
    }
