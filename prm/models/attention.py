"""Attention over rows of prefix trees: one function, with a kernel for each kind of device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from prm.models import sharding
from prm.models.blocked_attention import BLOCK, compute_blocked_attention
from prm.models.decoder import Attend


def make_tree_mask(ends_BT: jax.Array) -> jax.Array:
    """[row, query, key]: a token sees itself and its ancestors."""
    index = jnp.arange(ends_BT.shape[-1])
    return (index <= index[:, None]) & (index[:, None] < ends_BT[..., None, :])


def compute_plain_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, ends: jax.Array, backend: Any = "xla"
) -> jax.Array:
    """The reference. With the cuDNN backend it is also the GPU kernel."""
    # The mask is causal already, but cuDNN skips the upper half only if it is told.
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=make_tree_mask(ends)[:, None],
        is_causal=backend == "cudnn",
        implementation=backend,
    )


def compute_splash_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, ends: jax.Array, interpret: bool = False
) -> jax.Array:
    """The TPU kernel, which skips blocks that the mask empties."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    size = next(size for size in (512, 256, 128) if ends.shape[1] % size == 0)
    blocks = splash.BlockSizes(size, size, size, size, size, size, size, size)

    def attend_row(row: tuple[jax.Array, ...]) -> jax.Array:
        *inputs, row_ends = row
        kernel = splash.make_splash_mha_single_device(
            make_tree_mask(row_ends)[None],
            block_sizes=blocks,
            residual_checkpoint_name="attention",
            interpret=interpret,
        )
        # Splash turns this flag into an array, which its own `if` cannot read while tracing.
        for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
            setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=True))
        return kernel(*(x.swapaxes(0, 1) for x in inputs)).swapaxes(0, 1)

    return jax.lax.map(attend_row, (query * query.shape[-1] ** -0.5, key, value, ends))


KERNELS = {
    "plain": compute_plain_attention,
    "blocked": compute_blocked_attention,
    "splash": compute_splash_attention,
    "cudnn": functools.partial(compute_plain_attention, backend="cudnn"),
}


def choose_kernel(platform: str, length: int, head_width: int, dtype: Any) -> str:
    if length < 256 or length % BLOCK:
        return "plain"
    if platform == "tpu":
        return "splash" if length % 128 == 0 else "plain"
    if platform == "gpu":
        usable = dtype == jnp.bfloat16 and head_width % 8 == 0 and head_width <= 128
        return "cudnn" if usable else "plain"
    return "blocked"


def make_tree_attention(ends_BT: jax.Array, mesh: Mesh, kernel: str = "auto") -> Attend:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: Any, _: Any) -> Any:
        name = kernel
        if name == "auto":
            _, length, _, width = query.shape
            name = choose_kernel(sharding.get_platform(mesh), length, width, query.dtype)
        function: Any = KERNELS[name]
        if mesh.size > 1 and name != "plain":
            heads = sharding.make_sharding(mesh, ["batch", None, "heads"], key.shape).spec
            rows = sharding.make_sharding(mesh, ["batch"], ends_BT.shape).spec
            specs = (heads, heads, heads, rows)
            function = jax.shard_map(
                function, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False
            )
        return function(query, key, value, ends_BT), cache

    return attend
