"""The sampler's keys and values. A prompt's are stored once, for all the slots that use it.

Axes beyond the decoder's: B is slots here, R a cache's rows, P a page's tokens.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from prm.data.packing import find_largest_divisor
from prm.models import sharding
from prm.models.running_softmax import MASKED, RunningSoftmax
from prm.models.shape import ModelConfig

PAGE = 64
_VALUES_AT_ONCE = 2**17  # A group of pages of this size stays in a core's own cache.


class KVCache(NamedTuple):
    """[layer, row, page, key head, token, head width]. Unless it is paged, a row is one page.

    Paged keys have their last two axes swapped, which makes a CPU's product five times faster.
    """

    keys: Any
    values: Any


class View(NamedTuple):
    """The part of a cache that each slot sees."""

    cache: KVCache
    row_B: jax.Array
    tokens_B: jax.Array


def make_abstract_cache(
    shape: ModelConfig, mesh: Mesh, dtype: Any, rows: int, tokens: int, paged: bool, shared: bool
) -> KVCache:
    """A cache of prompts is `shared`: every copy of the model holds all its rows."""
    page = min(PAGE, tokens) if paged else tokens
    size = shape.layers, rows, math.ceil(tokens / page), shape.kv_heads, page, shape.head_width
    layout = sharding.make_sharding(mesh, [None, None if shared else "batch", None, "heads"], size)
    sizes = (*size[:-2], shape.head_width, page) if paged else size, size
    return KVCache(*(jax.ShapeDtypeStruct(each, dtype, sharding=layout) for each in sizes))


def store_prompt(
    cache: KVCache, layer: jax.Array, row: jax.Array, new_TKH: KVCache, paged: bool
) -> KVCache:
    """The prompt is padded to whole pages."""
    page_size = cache.values.shape[-2]
    keys, values = (x.reshape(-1, page_size, *x.shape[1:]).swapaxes(1, 2) for x in new_TKH)
    place = layer, row, slice(len(keys))
    keys = keys.swapaxes(2, 3) if paged else keys
    return KVCache(cache.keys.at[place].set(keys), cache.values.at[place].set(values))


def update_kv_cache(view: View, layer: jax.Array, new_BKH: KVCache, paged: bool) -> KVCache:
    """Each slot's new token goes after those that it sees."""
    keys, values = view.cache
    page, offset = jnp.divmod(view.tokens_B, values.shape[-2])
    place = layer, view.row_B, page, slice(None), offset
    keys = keys.at[(*place[:-1], slice(None), offset) if paged else place].set(new_BKH.keys)
    return KVCache(keys, values.at[place].set(new_BKH.values))


def _compute_einsum(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(equation, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _mask_logits(logits_BKGP: jax.Array, tokens_B: jax.Array) -> jax.Array:
    visible_BP = jnp.arange(logits_BKGP.shape[-1]) < tokens_B[:, None]
    return jnp.where(visible_BP[:, None, None], logits_BKGP, MASKED)


def _add_slot_keys(
    sums: RunningSoftmax, query_BKGH: jax.Array, page: KVCache, tokens_B: jax.Array, key_axes: str
) -> RunningSoftmax:
    logits = _mask_logits(
        _compute_einsum(f"bkgh,bk{key_axes}->bkgp", query_BKGH, page.keys), tokens_B
    )
    return sums.add(
        logits, lambda weights: _compute_einsum("bkgp,bkph->bkgh", weights, page.values)
    )


def _add_prompt_keys(
    sums: RunningSoftmax, query_BKGH: jax.Array, page: View, key_axes: str
) -> RunningSoftmax:
    (keys, values), row_B, tokens_B = page
    if len(keys) > 8:
        return _add_slot_keys(
            sums, query_BKGH, KVCache(keys[row_B], values[row_B]), tokens_B, key_axes
        )
    # With few prompts, one product with all of them beats a copy for every slot.
    logits = _compute_einsum(f"bkgh,rk{key_axes}->kbgrp", query_BKGH, keys)
    mine_BR = jax.nn.one_hot(row_B, len(keys))

    def mix(weights_BKGP: jax.Array) -> jax.Array:
        spread = weights_BKGP.swapaxes(0, 1)[:, :, :, None] * mine_BR[:, None, :, None]
        return _compute_einsum("kbgrp,rkph->kbgh", spread, values).swapaxes(0, 1)

    return sums.add(_mask_logits(logits[:, jnp.arange(len(row_B)), :, row_B], tokens_B), mix)


def attend_whole(query_BKGH: jax.Array, layer: jax.Array, prompts: View, own: View) -> jax.Array:
    """Reads every row whole, which suits accelerators and short samples. Slot i has row i."""
    shared, mine = (KVCache(*(x[layer, :, 0] for x in view.cache)) for view in (prompts, own))
    sums = RunningSoftmax.empty(query_BKGH)
    sums = _add_prompt_keys(sums, query_BKGH, prompts._replace(cache=shared), "ph")
    return _add_slot_keys(sums, query_BKGH, mine, own.tokens_B, "ph").attended


def _scan_pages(view: View, read: Callable[..., RunningSoftmax], sums: RunningSoftmax) -> Any:
    """Calls `read(sums, page, the tokens that each slot has from there on)` while any has some."""
    size = view.cache.values.shape[-2]
    pages = -(-view.tokens_B.max() // size)
    return jax.lax.fori_loop(0, pages, lambda i, s: read(s, i, view.tokens_B - i * size), sums)


def attend_paged(query_BKGH: jax.Array, layer: jax.Array, prompts: View, own: View) -> jax.Array:
    """Reads only the pages that hold tokens, since a CPU pays for every byte.

    Neighbouring slots are read together, so this is fastest when they are sorted by length.
    """

    def read_prompts(sums: RunningSoftmax, page: jax.Array, left_B: jax.Array) -> RunningSoftmax:
        shared = KVCache(*(x[layer, :, page] for x in prompts.cache))
        return _add_prompt_keys(sums, query_BKGH, View(shared, prompts.row_B, left_B), "hp")

    def attend_group(group: Any) -> jax.Array:
        sums, query, row_B, tokens_B = group

        def read(sums: RunningSoftmax, page: jax.Array, left_B: jax.Array) -> RunningSoftmax:
            # A slot with no tokens left reads a neighbour's page, which costs no memory traffic.
            rows = jnp.where(left_B > 0, row_B, row_B[left_B.argmax()])
            gathered = KVCache(*(x[layer, rows, page] for x in own.cache))
            return _add_slot_keys(sums, query, gathered, left_B, "hp")

        return _scan_pages(View(own.cache, row_B, tokens_B), read, sums).attended

    sums = _scan_pages(prompts, read_prompts, RunningSoftmax.empty(query_BKGH))
    most = max(1, _VALUES_AT_ONCE // math.prod(own.cache.keys.shape[3:]))
    size = find_largest_divisor(len(query_BKGH), most)
    inputs = sums, query_BKGH, own.row_B, own.tokens_B
    groups = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), inputs)
    return jax.lax.map(attend_group, groups).reshape(query_BKGH.shape)
