"""Attention that takes its keys a part at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

MASKED = -1e30


class RunningSoftmax(NamedTuple):
    """Sums over the keys so far, in float32, relative to each query's largest logit."""

    peak: jax.Array
    total: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, query: jax.Array) -> RunningSoftmax:
        zeros = jnp.zeros_like(query, jnp.float32)
        return cls(zeros[..., :1] + MASKED, zeros[..., :1], zeros)

    def add(self, logits: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> RunningSoftmax:
        """`mix` turns weights on these keys into the weighted sum of their values."""
        peak = jnp.maximum(self.peak, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - peak), jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(-1, keepdims=True)
        return RunningSoftmax(peak, total, decay * self.values + mix(weights))

    @property
    def attended(self) -> jax.Array:
        return self.values / self.total
