import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from support import assert_usage_error, get_report

from prm import settings
from prm.configs.shapes import KNOWN_SHAPES
from prm.data.packing import Rows
from prm.inference import decode
from prm.inference.cache import make_abstract_cache
from prm.inference.score import score_step
from prm.launch.plan import estimate_training_memory
from prm.models import sharding
from prm.models.decoder import Decoder
from prm.models.shape import ModelConfig
from prm.training.loop import make_step
from prm.training.objectives import Batch
from prm.training.recipe import Recipe
from prm.training.step import is_trained

CONFIG = settings.load_config("prm800k_7b")
BASE = KNOWN_SHAPES[CONFIG.model]
REWARD = dataclasses.replace(BASE, classes=3)


def pod(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * 3)


def by_rows(mesh, *sizes, dtype=jnp.int32):
    return jax.ShapeDtypeStruct(
        sizes, dtype, sharding=sharding.make_sharding(mesh, ["batch"], sizes)
    )


def training_inputs(step, rows, length):
    mesh, shape = step.decoder.mesh, step.decoder.shape
    weights = sharding.make_abstract_weights(shape, mesh, jnp.float32)
    trained = {name: w for name, w in weights.items() if is_trained(name, shape.lora_rank)}
    weight_sizes = (rows, length, max(1, shape.classes))
    batch = Batch(
        Rows(*[by_rows(mesh, rows, length)] * 4), by_rows(mesh, *weight_sizes, dtype=jnp.float32)
    )
    return trained, {name: w for name, w in weights.items() if name not in trained}, batch


def for_tpu(function, *arguments, static=0):
    bound = jax.jit(functools.partial(function, *arguments[:static]))
    return jax.export.export(bound, platforms=["tpu"])(*arguments[static:])


@pytest.mark.parametrize("tensor", [1, 4])
def test_the_7b_training_step_lowers_for_64_chips_with_nothing_large_replicated(tensor):
    mesh = pod(data=1, fsdp=64 // tensor, tensor=tensor)
    step = make_step(REWARD, settings.build_dataclass(Recipe, CONFIG.train), mesh, jnp.bfloat16)
    params, frozen, batch = training_inputs(step, 64, CONFIG.train.row_length)
    state, sums = jax.eval_shape(step.start, params)
    placed = jax.jit(step.start).trace(params).lower(lowering_platforms=("tpu",)).as_text()
    large = [a for a in jax.tree.leaves((state, sums)) if 4 * a.size > 2**20]
    constraints = [line for line in placed.splitlines() if "sharding_constraint" in line]
    sizes = [
        math.prod(map(int, line.rpartition("tensor<")[2].split("x")[:-1])) for line in constraints
    ]
    on_large = [line for line, size in zip(constraints, sizes, strict=True) if 4 * size > 2**20]
    assert len(on_large) == len(large) == 32 and all('"fsdp"' in line for line in on_large)
    assert "splash_mha_dkv" in for_tpu(step.accumulate, sums, params, frozen, batch).mlir_module()
    assert for_tpu(step.update, state._replace(params=params), sums, 1.0, 1e-5).nr_devices == 64


@pytest.mark.parametrize("data", [32, 2])  # A whole slice, and the one host that really runs them.
def test_the_7b_score_and_decode_steps_lower_for_tpu(data):
    mesh = pod(data=data, fsdp=1, tensor=2)
    scorer, writer = (Decoder(shape, mesh, jnp.bfloat16) for shape in (REWARD, BASE))
    reward, base = (sharding.make_abstract_weights(s, mesh, jnp.bfloat16) for s in (REWARD, BASE))
    rows = Rows(*[by_rows(mesh, 64, 2048)] * 4)
    assert "splash_mha_fwd" in for_tpu(score_step, scorer, reward, rows, static=1).mlir_module()
    prompts = make_abstract_cache(BASE, mesh, jnp.bfloat16, 3, 512, paged=False, shared=True)
    cache = make_abstract_cache(BASE, mesh, jnp.bfloat16, 256, 1024, paged=False, shared=False)
    prompt = np.zeros(512, np.int32)
    prefill = for_tpu(decode.prefill_prompt, writer, False, base, prompts, 0, prompt, static=2)
    assert "splash_mha_fwd" in prefill.mlir_module()
    slots = decode.Slots(*[by_rows(mesh, 256)] * 6, by_rows(mesh, 256, 2, dtype=jnp.uint32))
    arguments = (writer, 8, False, base, prompts, cache, slots, np.array([2], np.int32), 1.0, 0.0)
    assert for_tpu(decode.decode_steps, *arguments, static=3).nr_devices == 2 * data


SMOLLM = ModelConfig(49_152, 576, 30, 9, 3, 64, 1536, 8192, tied=True, classes=3)
QWEN = dataclasses.replace(KNOWN_SHAPES["Qwen/Qwen2.5-Math-1.5B"], classes=3)


def test_training_and_scoring_lower_for_a_gpu_with_cudnn(monkeypatch):
    monkeypatch.setattr(sharding, "get_platform", lambda mesh: "gpu")
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91200)
    step = make_step(QWEN, Recipe(), sharding.make_mesh(jax.devices()[:1]), jnp.bfloat16)
    params, frozen, batch = training_inputs(step, 2, 4096)
    _, sums = jax.eval_shape(step.start, params)
    training = jax.jit(step.accumulate).trace(sums, params, frozen, batch)
    scoring = score_step.trace(step.decoder, params, batch.rows)
    for traced, kernel in [(training, "SoftmaxBackward"), (scoring, "Softmax")]:
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert f"__cudnn$fmhaScaleBias{kernel}" in text


@pytest.mark.parametrize(
    "shape, recipe, sizes",
    [
        (SMOLLM, Recipe(), {"data": 1, "fsdp": 1, "tensor": 1}),
        (QWEN, Recipe(), {"data": 1, "fsdp": 4, "tensor": 2}),
        (dataclasses.replace(QWEN, classes=0), Recipe(), {"data": 2, "fsdp": 4, "tensor": 1}),
        (REWARD, Recipe(), {"data": 1, "fsdp": 8, "tensor": 1}),
        (REWARD, Recipe(lora_rank=32), {"data": 1, "fsdp": 1, "tensor": 1}),
    ],
)
def test_planned_memory_is_within_a_fifth_of_xlas(shape, recipe, sizes):
    mesh = sharding.make_mesh(jax.devices()[: math.prod(sizes.values())], **sizes)
    step = make_step(shape, recipe, mesh, jnp.float32)
    params, frozen, batch = training_inputs(step, sharding.count_batch_shards(mesh), 2048)
    started = jax.jit(step.start).lower(params).compile()
    state, sums = started.out_info
    compiled = type(step).accumulate.lower(step, sums, state.params, frozen, batch).compile()
    held = jax.tree.leaves((state, sums, frozen))
    measured = sum(4 * math.prod(a.sharding.shard_shape(a.shape)) for a in held)
    measured += compiled.memory_analysis().temp_size_in_bytes
    assert sum(estimate_training_memory(shape, recipe, sizes, 2048, 4)) == pytest.approx(
        measured, rel=0.2
    )


def test_plans(monkeypatch):
    monkeypatch.setattr("prm.models.store.load_shape", None)  # The pod configs need no network.
    plan = get_report("plan", "--config", "prm800k_7b", "--tpu", "v5p-32")
    assert (plan["chips"], plan["hosts"], plan["fits"]) == (16, 4, True) and plan["chip_hours"] > 0
    assert not get_report("plan", "--config", "prm800k_7b", "--tpu", "v5litepod-4")["fits"]
    assert not get_report("plan", "--config", "prm800k_7b", "--gpu-gib", 74)["fits"]
    assert get_report("plan", "--config", "prm800k:lora", "--gpu-gib", 74)["fits"]
    stages = get_report("plan", "--config", "figure4_math", "--tpu", "v6e-64")["stages"]
    assert stages["sample"]["kv_cache"] > 0 and stages["train teacher"]["optimiser"] > 0
    assert "key-value heads" in assert_usage_error(
        "plan", "--config", "prm800k_7b", "--tpu", "v4-64", "--config.mesh.tensor=8"
    )
