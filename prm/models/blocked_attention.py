"""Tree attention for CPUs, which visits only the keys that a block of queries can see.

In depth-first order those keys are the block itself and the ancestors of its first token.
They are gathered a chunk at a time, under a running softmax. The loops' lengths depend on the
data, so the gradient is written out. Axes: I blocks, Q a block's queries, S a chunk's keys.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from prm.models.running_softmax import MASKED, RunningSoftmax

BLOCK = 128
_CHUNK = 256


def compute_blocked_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, ends: jax.Array
) -> jax.Array:
    rows, length, heads, width = query.shape
    kv_heads, blocks = key.shape[2], rows * length // BLOCK
    # Rows become one long row; a key head's queries become one matrix.
    grouped = (query * width**-0.5).reshape(blocks, BLOCK, kv_heads, -1, width)
    query_IKQH = grouped.transpose(0, 2, 3, 1, 4).reshape(blocks, kv_heads, -1, width)
    key_TKH, value_TKH = (x.reshape(-1, kv_heads, width) for x in (key, value))
    inputs = (x.astype(jnp.float32) for x in (query_IKQH, key_TKH, value_TKH))
    attended = _attend_blocks(*inputs, _find_visible_keys(ends))
    attended = attended.reshape(blocks, kv_heads, heads // kv_heads, BLOCK, width)
    return attended.transpose(0, 3, 1, 2, 4).reshape(query.shape).astype(query.dtype)


def _find_visible_keys(ends_BT: jax.Array) -> tuple[jax.Array, ...]:
    """For each block: its start, how many chunks it needs, and its keys' indices and ends."""
    rows, length = ends_BT.shape
    index, starts = jnp.arange(length), jnp.arange(0, length, BLOCK)[:, None]
    visible = (index < starts + BLOCK) & (ends_BT[:, None] > starts)
    slots = -(-length // _CHUNK) * _CHUNK
    keys = jax.vmap(jax.vmap(lambda v: jnp.nonzero(v, size=slots, fill_value=0)[0]))(visible)
    counts = visible.sum(-1)
    ends = jnp.take_along_axis(ends_BT[:, None], keys, axis=-1)
    offsets = length * jnp.arange(rows)[:, None, None]
    ends = jnp.where(jnp.arange(slots) < counts[..., None], ends + offsets, 0)
    keys, ends = (x.reshape(-1, slots // _CHUNK, _CHUNK) for x in (keys + offsets, ends))
    return jnp.arange(0, rows * length, BLOCK), -(-counts.ravel() // _CHUNK), keys, ends


def _gather_chunk(
    query_KQH: jax.Array, key: jax.Array, value: jax.Array, plan: Any, chunk: jax.Array
) -> tuple[jax.Array, ...]:
    start, _, keys, ends = plan
    index_S = keys[chunk]
    key_KSH, value_KSH = key[index_S].swapaxes(0, 1), value[index_S].swapaxes(0, 1)
    query_index = start + jnp.arange(query_KQH.shape[1])[:, None] % BLOCK
    mask = (index_S <= query_index) & (query_index < ends[chunk])
    logits_KQS = jnp.where(mask, jnp.einsum("kqh,ksh->kqs", query_KQH, key_KSH), MASKED)
    return logits_KQS, key_KSH, value_KSH, index_S


def _compute_forward(query: jax.Array, key: jax.Array, value: jax.Array, plans: Any) -> Any:
    def block(inputs: Any) -> tuple[jax.Array, jax.Array]:
        query_KQH, plan = inputs

        def step(chunk: jax.Array, sums: RunningSoftmax) -> RunningSoftmax:
            logits, _, value_KSH, _ = _gather_chunk(query_KQH, key, value, plan, chunk)
            return sums.add(logits, lambda weights: weights @ value_KSH)

        sums = jax.lax.fori_loop(0, plan[1], step, RunningSoftmax.empty(query_KQH))
        return sums.attended, sums.peak + jnp.log(sums.total)

    attended, log_total = (
        checkpoint_name(x, "attention") for x in jax.lax.map(block, (query, plans))
    )
    return attended, (query, key, value, plans, attended, log_total)


def _compute_backward(saved: Any, d_attended: jax.Array) -> Any:
    query, key, value, plans, attended, log_total = saved

    def block(d_key_value: Any, inputs: Any) -> Any:
        query_KQH, plan, d_out, log_total_KQ1, d_mean = inputs

        def step(chunk: jax.Array, state: Any) -> Any:
            d_query, d_key, d_value = state
            logits, key_KSH, value_KSH, index_S = _gather_chunk(query_KQH, key, value, plan, chunk)
            weights = jnp.exp(logits - log_total_KQ1)
            d_logits = weights * (jnp.einsum("kqh,ksh->kqs", d_out, value_KSH) - d_mean)
            d_key = d_key.at[index_S].add(jnp.einsum("kqs,kqh->skh", d_logits, query_KQH))
            d_value = d_value.at[index_S].add(jnp.einsum("kqs,kqh->skh", weights, d_out))
            return d_query + d_logits @ key_KSH, d_key, d_value

        state = jax.lax.fori_loop(0, plan[1], step, (jnp.zeros_like(query_KQH), *d_key_value))
        return state[1:], state[0]

    d_mean = (d_attended * attended).sum(-1, keepdims=True)
    zeros = jnp.zeros_like(key), jnp.zeros_like(value)
    d_key_value, d_query = jax.lax.scan(block, zeros, (query, plans, d_attended, log_total, d_mean))
    return d_query, *d_key_value, None


@jax.custom_vjp
def _attend_blocks(query: jax.Array, key: jax.Array, value: jax.Array, plans: Any) -> jax.Array:
    return _compute_forward(query, key, value, plans)[0]


_attend_blocks.defvjp(_compute_forward, _compute_backward)
