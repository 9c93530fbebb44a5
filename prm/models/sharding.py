"""The mesh, and the one table that says how arrays lie on it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from prm.errors import UserError
from prm.models.shape import ModelConfig

MESH_AXES = ("data", "fsdp", "tensor")
RULES = {
    "batch": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocabulary": ("tensor",),
}


def resolve_mesh_sizes(
    devices: int, data: int = 1, fsdp: int = -1, tensor: int = 1
) -> dict[str, int]:
    """Fills in the axis that is -1, and checks the rest against the device count."""
    sizes = {"data": data, "fsdp": fsdp, "tensor": tensor}
    fixed = math.prod(size for size in sizes.values() if size > 0)
    filled = {axis: devices // fixed if size == -1 else size for axis, size in sizes.items()}
    if min(filled.values()) < 1 or math.prod(filled.values()) != devices:
        raise UserError(
            f"mesh {sizes} does not fit {devices} devices; make mesh.data, mesh.fsdp and"
            f" mesh.tensor multiply to {devices} (one may be -1)"
        )
    return filled


def check_heads(shape: ModelConfig, tensor: int) -> None:
    if shape.kv_heads % tensor:
        heads = f"the model's {shape.kv_heads} key-value heads"
        raise UserError(f"mesh.tensor is {tensor}; make it divide {heads}")


def make_mesh(devices: Sequence[Any] | None = None, **sizes: int) -> Mesh:
    devices = jax.devices() if devices is None else devices
    shape = tuple(resolve_mesh_sizes(len(devices), **sizes).values())
    return jax.make_mesh(shape, MESH_AXES, (AxisType.Auto,) * 3, devices=devices)


def get_device_bytes(device: Any) -> int | None:
    """An accelerator's memory. A CPU reports none."""
    return (device.memory_stats() or {}).get("bytes_limit")


def choose_inference_split(shape: ModelConfig, itemsize: int, devices: int, memory: float) -> int:
    """The fewest devices to split a model over so that it leaves most of their memory free."""
    splits = [n for n in range(1, devices + 1) if devices % n == shape.kv_heads % n == 0]
    return next((n for n in splits if shape.parameters * itemsize / n < 0.4 * memory), splits[-1])


def make_inference_mesh(
    shape: ModelConfig, itemsize: int, devices: Sequence[Any] | None = None
) -> Mesh:
    """Each host samples and scores by itself, with as many copies of the model as fit."""
    devices = jax.local_devices() if devices is None else devices
    tensor = choose_inference_split(
        shape, itemsize, len(devices), get_device_bytes(devices[0]) or math.inf
    )
    return make_mesh(devices, data=-1, fsdp=1, tensor=tensor)


def describe_mesh(mesh: Mesh) -> str:
    axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    return f"{mesh.size} device{'s' * (mesh.size > 1)} ({get_platform(mesh)}; {axes})"


def get_platform(mesh: Mesh) -> str:
    """A mesh with no devices stands for a TPU slice, when a step is lowered ahead of time."""
    return mesh.devices.flat[0].platform if isinstance(mesh, Mesh) else "tpu"


def count_batch_shards(mesh: Mesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def make_sharding(mesh: Mesh, axes: Sequence[str | None], sizes: Sequence[int]) -> NamedSharding:
    """Splits each named axis by its rule, where the size divides evenly."""
    spec = []
    for axis, size in zip(axes, sizes, strict=False):
        rule = RULES.get(axis or "", ())
        spec.append(rule if rule and size % math.prod(mesh.shape[r] for r in rule) == 0 else None)
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain_sharding(array: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    if mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, make_sharding(mesh, axes, array.shape))


def make_abstract_weights(
    shape: ModelConfig, mesh: Mesh, dtype: Any
) -> dict[str, jax.ShapeDtypeStruct]:
    """Where each weight lies. A reward head is always float32, so that scores do not tie."""
    weights = {}
    for name, axes in shape.weights().items():
        names, sizes = zip(*axes, strict=True)
        kind = np.float32 if name.startswith("head") else dtype
        weights[name] = jax.ShapeDtypeStruct(
            sizes, kind, sharding=make_sharding(mesh, names, sizes)
        )
    return weights


def put_rows(arrays: Any, mesh: Mesh) -> Any:
    """Sends each of this host's devices its own rows of a batch."""
    if mesh.size == 1:
        return arrays  # jit moves them more cheaply.

    def put(array: np.ndarray) -> jax.Array:
        layout = make_sharding(mesh, ["batch"], array.shape)
        return jax.make_array_from_callback(array.shape, layout, array.__getitem__)

    return jax.tree.map(put, arrays)
