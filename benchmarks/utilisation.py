"""Training speed as a share of this device's own matrix rate, counting only real tokens.

On an accelerator the model has Qwen2.5-1.5B's shape. On a CPU it has SmolLM2-135M's.
"""

import dataclasses
import math
from argparse import Namespace
from pathlib import Path

from benchmarks.harness import MODEL, print_row, time_call, time_in_new_process
from prm.data.formats import read_samples


def _measure_step(data: Path) -> dict[str, float]:
    from prm import runtime

    runtime.configure()
    import jax

    from prm.configs.shapes import KNOWN_SHAPES
    from prm.models import sharding, store
    from prm.models.model import init_missing_params, resolve_dtype
    from prm.training.batches import MicrobatchConfig, make_example_groups
    from prm.training.loop import make_step
    from prm.training.objectives import derive_metadata
    from prm.training.recipe import Recipe

    mesh, dtype = sharding.make_mesh(jax.devices()[:1]), resolve_dtype("auto")
    spec, on_cpu = (
        derive_metadata(store.load_spec(MODEL), "prm", None),
        sharding.get_platform(mesh) == "cpu",
    )
    shape = (
        spec.shape
        if on_cpu
        else dataclasses.replace(KNOWN_SHAPES["Qwen/Qwen2.5-Math-1.5B"], classes=3)
    )
    side = 2048 if on_cpu else 8192
    matrix, product = (
        jax.random.normal(jax.random.key(0), (side, side), dtype),
        jax.jit(jax.numpy.matmul),
    )
    peak = (
        2
        * side**3
        / min(time_call(lambda: product(matrix, matrix).block_until_ready())[1] for _ in range(10))
    )

    recipe = Recipe(batch_size=8 if on_cpu else 64, recompute=False)
    units = make_example_groups(
        spec, list(read_samples(data / "prm800k/phase1_test.jsonl")), recipe
    )
    layout = MicrobatchConfig.choose(units, recipe, 3, mesh)
    microbatches, weight, tokens = layout.make_microbatches(units[: recipe.batch_size])
    step = make_step(shape, recipe, mesh, dtype)
    carried = step.start(init_missing_params(shape, mesh, 0, {}))

    def train_step() -> None:
        nonlocal carried
        state, sums = carried
        for batch in microbatches:
            sums = step.accumulate(sums, state.params, {}, batch)
        carried = jax.block_until_ready(step.update(state, sums, weight, 1e-5))[:2]

    seconds = min(time_call(train_step)[1] for _ in range(2 if on_cpu else 4))
    multiplied = sum(
        math.prod(size) for name, size in shape.sizes().items() if name.startswith("layers/")
    )
    padding = 1 - tokens / sum(batch.rows.tokens.size for batch in microbatches)
    return {
        "matrix_GFLOP_per_s": peak / 1e9,
        "tokens_per_s": tokens / seconds,
        "percent_padding": 100 * padding,
        "percent_of_matrix_rate": 100 * 6 * multiplied * tokens / seconds / peak,
    }


def benchmark_utilisation(options: Namespace, scratch: Path) -> None:
    print_row("one training step", **time_in_new_process(_measure_step, options.data)[0])
