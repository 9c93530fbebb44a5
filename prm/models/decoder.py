"""The decoder that every objective shares.

Array names end in their axes: B rows, T tokens, D width, F MLP width, N query heads,
K key and value heads, G query heads per key head, H head width, L layers, V vocabulary, C classes.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from prm.models.shape import ModelConfig
from prm.models.sharding import constrain_sharding

Params = dict[str, jax.Array]
# (query_BTNH, key_BTKH, value_BTKH, cache, layer) -> (attended_BTNH, cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]
# Everything between matrix products is cheaper to compute again than to store.
_KEEP_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names("attention"),
)


def init_weight(name: str, key: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    if name.endswith("_norm"):
        return jnp.ones(sizes)
    if name.endswith(("_bias", "_lora_b")):
        return jnp.zeros(sizes)
    inputs = sizes[-1] if name.endswith("embedding") else sizes[-2]
    return jax.random.normal(key, sizes) * (0.01 if name == "head" else 1.0) / math.sqrt(inputs)


def _declare_param(module: nn.Module, name: str, sizes: tuple[int, ...]) -> jax.Array:
    return module.param(name, lambda key: init_weight(name, key, sizes))


@jax.custom_vjp
def _apply_scale(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * scale


def _compute_scale_gradients(inputs: tuple[jax.Array, jax.Array], d_out: jax.Array) -> Any:
    """A product sums over the tokens: XLA's CPU backend fuses a plain sum into a slow kernel."""
    x, scale = inputs
    ones = jnp.ones((2, *x.shape[:-1]))
    d_scale = jnp.tensordot(ones, d_out * x, x.ndim - 1, precision="highest")[0]
    return d_out * scale, d_scale.astype(scale.dtype)


_apply_scale.defvjp(lambda x, scale: (x * scale, (x, scale)), _compute_scale_gradients)


def apply_rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return _apply_scale(wide, scale).astype(x.dtype)


def compute_rotary_frequencies(shape: ModelConfig) -> tuple[np.ndarray, float]:
    """Each pair's angle per position, and the gain that YaRN puts on queries and keys."""
    pairs = np.arange(shape.head_width // 2)
    # In float32, step for step as the reference does it: angles multiply any difference.
    exponents = (2 * pairs / shape.head_width).astype(np.float32).astype(np.float64)
    frequencies = 1 / (shape.rope_base**exponents).astype(np.float32)
    scaling: dict[str, Any] = dict(shape.rope_scaling)
    if not scaling:
        return frequencies, 1.0
    factor, kept, gain = scaling["factor"], np.zeros(len(pairs)), 1.0
    original = scaling.get("original_max_position_embeddings", shape.context)
    if scaling["rope_type"] == "llama3":
        turns = original * frequencies / (2 * np.pi)
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    elif scaling["rope_type"] == "yarn":
        turns = np.array([scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)])
        fast, slow = len(pairs) * np.log(original / (2 * np.pi * turns)) / np.log(shape.rope_base)
        ramp = [max(math.floor(fast), 0), min(math.ceil(slow), shape.head_width - 1) + 1e-9]
        kept = np.interp(pairs, ramp, [1, 0])
        gain = scaling.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return (frequencies * (kept + (1 - kept) / factor)).astype(np.float32), gain


def _apply_rotary_embedding(x_BTNH: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x_BTNH, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x_BTNH.dtype)


def _set_matmul_precision(dtype: Any) -> Any:
    """Accelerators otherwise multiply float32 numbers in fewer bits."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else None)


class Block(nn.Module):
    shape: ModelConfig
    mesh: Mesh
    attend: Attend

    @nn.compact
    def __call__(self, carry: Any, layer: jax.Array, rotation: Any) -> tuple[Any, None]:
        x_BTD, cache = carry
        shape, epsilon = self.shape, self.shape.norm_epsilon
        weights = {
            name.removeprefix("layers/"): _declare_param(
                self, name.removeprefix("layers/"), sizes[1:]
            )
            for name, sizes in shape.sizes().items()
            if name.startswith("layers/")
        }

        def linear(name: str, x: jax.Array, output_axis: str | None = None) -> jax.Array:
            flat = x.reshape(-1, x.shape[-1])
            y = flat @ weights[name].astype(x.dtype)
            if shape.lora_rank:
                down, up = (weights[f"{name}_lora_{part}"].astype(x.dtype) for part in "ab")
                y += flat @ down @ up
            if name in shape.biased:
                y += weights[f"{name}_bias"].astype(x.dtype)
            return constrain_sharding(
                y.reshape(*x.shape[:2], -1), self.mesh, "batch", None, output_axis
            )

        normed_BTD = apply_rms_norm(x_BTD, weights["attention_norm"], epsilon)
        query, key, value = (
            linear(name, normed_BTD, "heads").reshape(*x_BTD.shape[:2], -1, shape.head_width)
            for name in ("query", "key", "value")
        )
        if shape.head_norm:
            query = apply_rms_norm(query, weights["query_norm"], epsilon)
            key = apply_rms_norm(key, weights["key_norm"], epsilon)
        query, key = (
            _apply_rotary_embedding(query, *rotation),
            _apply_rotary_embedding(key, *rotation),
        )
        attended_BTNH, cache = self.attend(query, key, value, cache, layer)
        x_BTD += linear("output", attended_BTNH.reshape(*x_BTD.shape[:2], -1))

        normed_BTD = apply_rms_norm(x_BTD, weights["mlp_norm"], epsilon)
        gated_BTF = nn.silu(linear("gate", normed_BTD, "mlp")) * linear("up", normed_BTD, "mlp")
        return (x_BTD + linear("down", gated_BTF), cache), None


class Decoder(nn.Module):
    """Returns hidden states. `attend` decides what each token sees, and may keep a cache."""

    shape: ModelConfig
    mesh: Mesh
    dtype: Any = jnp.float32
    recompute: bool = False

    @nn.compact
    def __call__(
        self, tokens_BT: jax.Array, positions_BT: jax.Array, attend: Attend, cache: Any = None
    ) -> tuple[jax.Array, Any]:
        shape = self.shape
        embedding_VD = _declare_param(self, "embedding", (shape.vocabulary, shape.width))
        x_BTD = constrain_sharding(embedding_VD[tokens_BT].astype(self.dtype), self.mesh, "batch")
        frequencies, gain = compute_rotary_frequencies(shape)
        angles = positions_BT[..., None, None] * frequencies
        rotation = gain * jnp.cos(angles), gain * jnp.sin(angles)
        shallow = shape.layers <= 4  # A loop would cost these more than it saves in compiling.
        block: Any = Block
        if self.recompute or not shallow:
            policy = None if self.recompute else _KEEP_PRODUCTS
            block = nn.remat(Block, prevent_cse=shallow, policy=policy)
        layers = nn.scan(
            block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            unroll=shape.layers if shallow else 1,
            check_constancy_invariants=False,
        )(shape, self.mesh, attend, name="layers")
        (x_BTD, cache), _ = layers((x_BTD, cache), jnp.arange(shape.layers), rotation)
        final_norm = _declare_param(self, "final_norm", (shape.width,))
        return apply_rms_norm(x_BTD, final_norm, shape.norm_epsilon), cache

    @nn.nowrap
    def compute_hidden_states(self, params: Params, *inputs: Any) -> tuple[jax.Array, Any]:
        with _set_matmul_precision(self.dtype):
            return self.apply({"params": unflatten_dict(params, sep="/")}, *inputs)  # type: ignore[return-value]


def compute_logits(params: Params, hidden: jax.Array) -> jax.Array:
    """Float32 logits over the classes of a reward model, or over the vocabulary."""
    if "head" not in params:
        table_VD = params.get("unembedding", params["embedding"]).astype(hidden.dtype)
        with _set_matmul_precision(hidden.dtype):
            return jnp.einsum("...d,vd->...v", hidden, table_VD, preferred_element_type=jnp.float32)
    hidden = hidden.astype(jnp.float32)
    if "head_hidden" in params:
        hidden = jnp.matmul(hidden, params["head_hidden"], precision="highest")
        hidden = nn.relu(hidden + params["head_hidden_bias"])
    return jnp.matmul(hidden, params["head"], precision="highest") + params["head_bias"]
