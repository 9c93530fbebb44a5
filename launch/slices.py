"""TPU slices: what a name such as v5p-128 stands for."""

import math
import re
from dataclasses import dataclass

from prm.errors import UserError

CHIPS_PER_HOST = 4


@dataclass(frozen=True)
class Slice:
    name: str  # As the Cloud TPU API spells it.
    chips: int
    hosts: int
    devices: int  # As JAX counts them.
    gib_per_chip: float
    tflops_per_chip: float  # Peak, in bfloat16.
    runtime: str | None = None  # The VM image; None where the Cloud TPU API has no such slice.
    gke_accelerator: str = ""
    topology: str = ""


@dataclass(frozen=True)
class _Generation:
    gib: int
    tflops: int
    runtime: str | None
    gke_accelerator: str
    max_chips: int
    cubic: bool  # Wired in three dimensions, and named by cores, of which a chip has two.
    devices_per_chip: int = 1


_GENERATIONS = {
    "v4": _Generation(32, 275, "tpu-ubuntu2204-base", "tpu-v4-podslice", 4096, True),
    "v5litepod": _Generation(16, 197, "v2-alpha-tpuv5-lite", "tpu-v5-lite-podslice", 256, False),
    "v5p": _Generation(95, 459, "v2-alpha-tpuv5", "tpu-v5p-slice", 6144, True),
    "v6e": _Generation(32, 918, "v2-alpha-tpuv6e", "tpu-v6e-slice", 256, False),
    "tpu7x": _Generation(192, 2307, None, "tpu7x", 9216, True, devices_per_chip=2),
}
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_BELOW_A_CUBE = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4"}


def parse_slice(name: str) -> Slice:
    """The slice called `name`, such as v4-32, v5e-16, v5p-128, v6e-64 or tpu7x-32."""
    match = re.fullmatch(r"(v4|v5e|v5litepod|v5p|v6e|tpu7x)-([0-9]{1,6})", name.lower())
    if not match:
        raise UserError(f"unknown TPU type {name!r}; use v4-N, v5e-N, v5p-N, v6e-N or tpu7x-N")
    family, size = match[1].replace("v5e", "v5litepod"), int(match[2])
    generation = _GENERATIONS[family]
    if generation.cubic:
        chips = size // 2
        whole_cubes = size % 128 == 0 and 0 < chips <= generation.max_chips
        if size % 2 or not (chips in _BELOW_A_CUBE or whole_cubes):
            sizes = f"8, 16, 32, 64 and multiples of 128 up to {2 * generation.max_chips}"
            raise UserError(f"there is no {name}: the sizes are {sizes}")
        topology = _BELOW_A_CUBE.get(chips) or _stack_cubes(chips // 64)
        hosts = chips // CHIPS_PER_HOST
    else:
        if size not in _FLAT:
            raise UserError(f"there is no {name}: the sizes are {', '.join(map(str, _FLAT))}")
        chips, topology = size, _FLAT[size]
        hosts = 1 if chips <= 8 else chips // CHIPS_PER_HOST
    return Slice(
        name=f"{family}-{size}",
        chips=chips,
        hosts=hosts,
        devices=chips * generation.devices_per_chip,
        gib_per_chip=generation.gib,
        tflops_per_chip=generation.tflops,
        runtime=generation.runtime,
        gke_accelerator=generation.gke_accelerator,
        topology=topology,
    )


def _stack_cubes(cubes: int) -> str:
    """The most compact box of that many 4x4x4 cubes."""
    boxes = [
        (x, y, cubes // (x * y))
        for x in range(1, math.isqrt(cubes) + 1)
        for y in range(x, math.isqrt(cubes // x) + 1)
        if cubes % (x * y) == 0
    ]
    return "x".join(str(4 * side) for side in min(boxes, key=sum))
