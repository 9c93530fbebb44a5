"""The sampler's device side. B is slots here."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from prm.inference.cache import (
    KVCache,
    View,
    attend_paged,
    attend_whole,
    store_prompt,
    update_kv_cache,
)
from prm.models.attention import make_tree_attention
from prm.models.decoder import Decoder, Params, compute_logits

NOT_FINITE = -2  # In place of a token whose logits were not finite.


class Slots(NamedTuple):
    """One entry for each sample being written."""

    token: Any  # The last token, whose keys are not yet cached.
    length: Any  # Tokens written so far.
    limit: Any  # The length at which to stop; 0 for an idle slot.
    own_row: Any  # Where its own tokens are cached.
    prompt_row: Any
    prompt_length: Any  # Cached prompt tokens: all but the last.
    key: Any  # [B, 2] random key data.


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def prefill_prompt(
    decoder: Decoder, paged: bool, params: Params, prompts: KVCache, row: Any, tokens_T: jax.Array
) -> KVCache:
    causal = make_tree_attention(jnp.full((1, len(tokens_T)), len(tokens_T)), decoder.mesh)

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: Any, layer: Any) -> Any:
        cache = store_prompt(cache, layer, row, KVCache(key[0], value[0]), paged)
        return causal(query, key, value, cache, layer)

    positions = jnp.arange(len(tokens_T))[None]
    return decoder.compute_hidden_states(params, tokens_T[None], positions, attend, prompts)[1]


def _get_active_mask(slots: Slots) -> jax.Array:
    return slots.length < slots.limit


def _compute_next_logits(
    decoder: Decoder, params: Params, prompts: KVCache, cache: KVCache, slots: Slots, paged: bool
) -> tuple[jax.Array, KVCache]:
    # Rows that the compiler knows to be in order need no traffic between devices.
    row_B = slots.own_row if paged else jnp.arange(len(slots.token))
    cached_B = jnp.where(_get_active_mask(slots), slots.length, 0)
    prompt_view = View(prompts, slots.prompt_row, slots.prompt_length)

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: Any, layer: Any) -> Any:
        new = KVCache(key[:, 0], value[:, 0])
        cache = update_kv_cache(View(cache, row_B, cached_B), layer, new, paged)
        count, _, kv_heads, width = key.shape
        query_BKGH = query.reshape(count, kv_heads, -1, width) * width**-0.5
        read = attend_paged if paged else attend_whole
        attended = read(query_BKGH, layer, prompt_view, View(cache, row_B, cached_B + 1))
        return attended.reshape(query.shape).astype(query.dtype), cache

    positions = (slots.prompt_length + slots.length)[:, None]
    hidden, cache = decoder.compute_hidden_states(
        params, slots.token[:, None], positions, attend, cache
    )
    return compute_logits(params, hidden[:, 0]), cache


def sample_tokens(
    logits_BV: jax.Array, keys_B: jax.Array, temperature: Any, min_p: Any
) -> jax.Array:
    """Draws a group of tokens, then a token in it: exact, with 2 sqrt(V) random numbers, not V."""
    count, vocabulary = logits_BV.shape
    side = math.isqrt(vocabulary - 1) + 1
    padding = [(0, 0), (0, side * side - vocabulary)]
    logits = jnp.pad(logits_BV, padding, constant_values=-jnp.inf).reshape(count, side, side)
    odds = jnp.exp((logits - logits.max((1, 2), keepdims=True)) / jnp.maximum(temperature, 1e-20))
    odds = jnp.where(odds >= min_p, odds, 0)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (2, side)))(keys_B) * (temperature > 0)
    group = jnp.argmax(jnp.log(odds.sum(-1)) + noise[:, 0], axis=-1)
    within = jnp.argmax(jnp.log(odds[jnp.arange(count), group]) + noise[:, 1], axis=-1)
    return group * side + within


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=5)
def decode_steps(
    decoder: Decoder,
    steps: int,
    paged: bool,
    params: Params,
    prompts: KVCache,
    cache: KVCache,
    slots: Slots,
    end_ids: jax.Array,
    temperature: jax.Array,
    min_p: jax.Array,
) -> tuple[jax.Array, KVCache]:
    """Returns up to `steps` new tokens for each slot, with -1 after its end; and the cache."""

    def step(state: Any) -> Any:
        index, written, cache, slots = state
        logits, cache = _compute_next_logits(decoder, params, prompts, cache, slots, paged)
        keys = jax.random.wrap_key_data(slots.key, impl="threefry2x32")
        token = sample_tokens(
            logits, jax.vmap(jax.random.fold_in)(keys, slots.length), temperature, min_p
        )
        active = _get_active_mask(slots)
        limit = jnp.where((token[:, None] == end_ids).any(-1), 0, slots.limit)
        slots = slots._replace(token=token, length=slots.length + active, limit=limit)
        token = jnp.where(jnp.isfinite(logits.max(-1)), token, NOT_FINITE)
        return index + 1, written.at[:, index].set(jnp.where(active, token, -1)), cache, slots

    state = 0, jnp.full((len(slots.token), steps), -1), cache, slots
    state = jax.lax.while_loop(lambda s: (s[0] < steps) & _get_active_mask(s[3]).any(), step, state)
    return state[1], state[2]
