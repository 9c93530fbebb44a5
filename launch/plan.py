"""Sizes a job from its models' shapes: memory per chip, and chip-hours. Reads no weights."""

import dataclasses
import math
from typing import NamedTuple

from ml_collections import ConfigDict

from prm import settings
from prm.configs.shapes import KNOWN_SHAPES
from prm.data.packing import LONG_ROW, choose_row_length, round_up_to_power_of_two
from prm.errors import UserError
from prm.inference.sample import choose_slot_count
from prm.inference.score import get_tokens_per_device
from prm.launch.slices import Slice
from prm.models import sharding, store
from prm.models.shape import ModelConfig
from prm.training.objectives import CLASSES, LOGITS_AT_ONCE
from prm.training.recipe import DEFAULT_EPOCHS, Recipe
from prm.training.step import is_trained

GIB = 2**30
_USABLE = 0.9  # The runtime and fragmentation take the rest.
_DECODING_UTILISATION = 0.1  # Relative to the stated one: decoding waits for memory.


class Memory(NamedTuple):
    """Bytes on one device."""

    weights: float
    optimiser: float = 0  # With the gradients.
    activations: float = 0
    kv_cache: float = 0


@dataclasses.dataclass(frozen=True)
class Plan:
    chips: int
    hosts: int
    mesh: dict[str, int]
    gib_per_chip: float
    gib_available: float
    fits: bool
    stages: dict[str, dict[str, float]]  # GiB per chip, by kind.
    utilisation: float
    chip_hours: float | None
    advice: str

    def describe(self) -> str:
        lines = [f"{self.chips} chips on {self.hosts} hosts, mesh {self.mesh}", ""]
        lines.append(
            f"{'GiB per chip':20}" + "".join(f"{k:>13}" for k in (*Memory._fields, "total"))
        )
        for name, parts in self.stages.items():
            cells = (*parts.values(), sum(parts.values()))
            lines.append(f"{name:20}" + "".join(f"{gib:13.1f}" for gib in cells))
        verdict = "It fits" if self.fits else "It does not fit"
        lines += [
            "",
            f"{verdict}: {self.gib_per_chip} GiB of a usable {self.gib_available}. {self.advice}",
        ]
        if self.chip_hours is not None:
            lines.append(
                f"About {self.chip_hours:,.0f} chip-hours at {self.utilisation:.0%} utilisation"
                f" ({self.chip_hours / self.chips:,.1f} hours)."
            )
        return "\n".join(lines)


def _count_layer_values(shape: ModelConfig) -> int:
    """The values that one layer's gradient needs at once, per token."""
    heads = (shape.heads + shape.kv_heads) * shape.head_width
    return 6 * shape.mlp_width + 4 * shape.width + 3 * heads


def estimate_training_memory(
    shape: ModelConfig, recipe: Recipe, mesh: dict[str, int], tokens: int, itemsize: int
) -> Memory:
    """`tokens` is one device's share of a microbatch."""
    shape = dataclasses.replace(shape, lora_rank=recipe.lora_rank)
    sizes = {name: math.prod(size) for name, size in shape.sizes().items()}
    trained = sum(size for name, size in sizes.items() if is_trained(name, recipe.lora_rank))
    shards = mesh["fsdp"] * mesh["tensor"]
    weights = (4 * trained + itemsize * (shape.parameters - trained)) / shards
    # Two moments, the summed gradients, and one microbatch's before they are added.
    optimiser = 4 * (4 * trained - (0 if recipe.lora_rank else sizes["embedding"])) / shards
    layer = _count_layer_values(shape) / mesh["tensor"]
    products = 2 * (shape.mlp_width + (shape.heads + shape.kv_heads) * shape.head_width)
    kept = 2 * shape.width + products / mesh["tensor"]
    kept = shape.width if recipe.should_recompute(shape.parameters) else kept
    activations = itemsize * tokens * (shape.layers * kept + layer)
    layer_weights = sum(v for k, v in sizes.items() if k.startswith("layers/")) / shape.layers
    activations += 2 * itemsize * layer_weights / mesh["tensor"]  # Gathered, with their gradient.
    if not shape.classes:
        activations += 3 * 4 * LOGITS_AT_ONCE + 2 * itemsize * sizes["embedding"] / mesh["tensor"]
    return Memory(weights, optimiser, activations)


def _estimate_inference_memory(
    shape: ModelConfig, devices: int, memory: float, sample_tokens: int
) -> Memory:
    split = sharding.choose_inference_split(shape, 2, devices, memory)
    weights = 2 * shape.parameters / split
    if not sample_tokens:
        return Memory(
            weights, activations=get_tokens_per_device("tpu") * _count_layer_values(shape) / split
        )
    slots = choose_slot_count(shape, 2, sample_tokens, 0.35 * memory * split, 512)
    cache = 2 * slots * sample_tokens * shape.cache_values_per_token / split
    return Memory(weights, activations=3 * 4 * slots * shape.vocabulary, kv_cache=cache)


class _Workload(NamedTuple):
    model: str
    tokens: float  # 0 where the config gives no `sizing`.
    objective: str = ""  # Set for training.
    recipe: Recipe = Recipe()
    sample_tokens: int = 0  # Set for sampling.


def _describe_training(config: ConfigDict) -> _Workload:
    recipe, sizing = settings.build_dataclass(Recipe, config.train), config.get("sizing", {})
    examples = recipe.count_examples(config.objective, sizing.get("examples", 0))
    return _Workload(config.model, examples * sizing.get("tokens", 0), config.objective, recipe)


def _list_workloads(config: ConfigDict) -> dict[str, _Workload]:
    sizing, work = config.get("sizing", {}), {}
    train, test, length = (sizing.get(k, 0) for k in ("train_problems", "test_problems", "tokens"))
    train_pool = train * config.get("pool_size", 0) * length
    test_pool = test * config.get("test_pool_size", 0) * length
    if "generator" in settings.list_input_paths(config):
        limit = config.sampling.max_tokens
        work["sample"] = _Workload(config.generator, train_pool + test_pool, sample_tokens=limit)
    if config.experiment == "train":
        return work | {f"train {config.objective}": _describe_training(config)}
    teacher = config.get("teacher", "")
    if not teacher and "teacher_training" in config:
        work["train teacher"], teacher = (
            _describe_training(config.teacher_training),
            config.teacher_training.model,
        )
    sizes, seeds = config.get("sizes") or (0,), config.get("seeds", 1)
    labelled = seeds * train * length * sum(sizes)
    work["teacher"] = _Workload(teacher, test_pool + labelled + seeds * train * length * max(sizes))
    for objective in (name for name in ("prm", "orm") if name in config):
        recipe = settings.build_dataclass(Recipe, config[objective])
        tokens = 2 * labelled * (recipe.epochs or DEFAULT_EPOCHS[objective])  # Two series each.
        work[f"train {objective}s"] = _Workload(config.base, tokens, objective, recipe)
    return work | {
        "score": _Workload(config.base, seeds * (train_pool + 4 * len(sizes) * test_pool))
    }


def describe_gpus(gib: float, count: int = 1) -> Slice:
    """One machine's GPUs, whose speed is not known."""
    if not gib > 0:
        raise UserError("--gpu-gib must be above 0")
    return Slice(
        name=f"{count} GPUs",
        chips=count,
        hosts=1,
        devices=count,
        gib_per_chip=gib,
        tflops_per_chip=0,
    )


def plan(config: ConfigDict, hardware: Slice, utilisation: float = 0.4) -> Plan:
    if not 0 < utilisation <= 1:
        raise UserError("--utilisation is a share of peak speed, above 0 and at most 1")
    mesh = sharding.resolve_mesh_sizes(hardware.devices, **config.mesh)
    per_chip, shards = hardware.devices / hardware.chips, mesh["data"] * mesh["fsdp"]
    stages, flops, teacher_bytes = {}, [], 0.0
    for name, work in _list_workloads(config).items():
        if not work.model:
            continue
        shape = KNOWN_SHAPES.get(work.model) or store.load_shape(work.model)
        passes = 1 / _DECODING_UTILISATION if work.sample_tokens else 1.0
        if work.objective:
            recipe, passes = work.recipe, 3 + work.recipe.should_recompute(shape.parameters)
            recipe.check_mesh(shards)
            sharding.check_heads(shape, mesh["tensor"])
            shape = dataclasses.replace(shape, classes=CLASSES[work.objective])
            longest = min(recipe.max_length or LONG_ROW, shape.context)
            length = recipe.row_length or max(
                round_up_to_power_of_two(longest), choose_row_length(longest, LONG_ROW)
            )
            rows = recipe.microbatch_rows // shards or max(
                1, get_tokens_per_device("tpu") // length
            )
            memory = estimate_training_memory(
                shape, recipe, mesh, rows * length, 4 if recipe.dtype == "float32" else 2
            )
        else:
            devices, device_bytes = (
                hardware.devices // hardware.hosts,
                hardware.gib_per_chip * GIB / per_chip,
            )
            memory = _estimate_inference_memory(shape, devices, device_bytes, work.sample_tokens)
        parts = {name: memory}
        if work.recipe.lora_rank:  # Saving holds the frozen weights and the merged float32 ones.
            parts["merge LoRA"] = Memory(6 * shape.parameters / mesh["fsdp"] / mesh["tensor"])
        for stage, part in parts.items():
            part = part._replace(weights=part.weights + teacher_bytes)
            stages[stage] = {k: round(per_chip * v / GIB, 2) for k, v in part._asdict().items()}
        if name == "teacher":  # It stays loaded from here on.
            teacher_bytes = memory.weights
        flops.append(2 * passes * shape.parameters * work.tokens)
    needed = round(max((sum(parts.values()) for parts in stages.values()), default=0), 1)
    available = round(_USABLE * hardware.gib_per_chip, 1)
    rate = hardware.tflops_per_chip * 1e12 * utilisation * 3600
    hours = round(sum(flops) / rate, 1) if rate and flops and all(flops) else None
    advice = "" if stages else "The run makes its own models, which are not sized."
    if needed > available:
        advice = "Use more chips, or set lora_rank, or lower microbatch_rows or row_length."
    return Plan(
        hardware.chips,
        hardware.hosts,
        mesh,
        needed,
        available,
        needed <= available,
        stages,
        utilisation,
        hours,
        advice,
    )
