"""Which examples make up each step, and how they are laid out for the device."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax.sharding import Mesh

from prm.data import packing
from prm.data.jsonl import Record, format_location
from prm.errors import UserError
from prm.inference.score import get_tokens_per_device
from prm.models import sharding
from prm.models.model import ModelMetadata
from prm.progress import log_message
from prm.training.objectives import Batch, Example, make_examples
from prm.training.recipe import Recipe

ExampleGroup = list[Example]  # A solution, or a PRM800K tree. Batches and epochs count these.


def make_example_groups(
    spec: ModelMetadata, records: Sequence[Record], recipe: Recipe
) -> list[ExampleGroup]:
    """Leaves out, whole and with a message, solutions that are too long."""
    limit = recipe.max_length or spec.shape.context
    limit = min(limit, recipe.row_length or limit)
    examples = make_examples(
        spec, records, recipe, limit if recipe.row_length else min(limit, 2048)
    )
    if spec.objective != "lm" and examples and len(examples) < len(records):
        log_message(
            f"left out: {len(records) - len(examples)} of {len(records)} rows have nothing to train"
        )
    if too_long := [example for example in examples if len(example.tokens) > limit]:
        report = (
            f"{len(too_long)} of {len(examples)} solutions are too long (over {limit} tokens),"
            f" first at {format_location(too_long[0].source)}"
        )
        if len(too_long) == len(examples):
            raise UserError(f"{report}; raise max_length or row_length")
        log_message(f"left out: {report}")
    units: dict[object, ExampleGroup] = {}
    for index, example in enumerate(examples):
        if len(example.tokens) <= limit:
            tree = example.source.get("tree") if spec.objective == "prm" else None
            units.setdefault(index if tree is None else (tree,), []).append(example)
    if not units:
        raise UserError(f"the data holds nothing to train {spec.objective} on")
    return list(units.values())


@functools.lru_cache(maxsize=8)
def _get_epoch_order(seed: int, epoch: int, size: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(size).tolist()


def sample_indices(size: int, seed: int, start: int, stop: int) -> list[int]:
    """Positions start:stop of an endless run of shuffled epochs."""
    return [_get_epoch_order(seed, at // size, size)[at % size] for at in range(start, stop)]


@dataclasses.dataclass(frozen=True)
class MicrobatchConfig:
    """The shape of a run's microbatches. A step takes as many as its examples fill."""

    rows: int
    row_length: int
    classes: int
    shards: int = 1
    grain: int = 512  # A step's last microbatch shrinks to a multiple of this, in tokens a shard.

    @classmethod
    def choose(
        cls, units: Sequence[ExampleGroup], recipe: Recipe, classes: int, mesh: Mesh
    ) -> MicrobatchConfig:
        shards, platform = sharding.count_batch_shards(mesh), sharding.get_platform(mesh)
        lengths = [max(len(example.tokens) for example in unit) for unit in units]
        longest, tokens = max(lengths), math.ceil(recipe.batch_size * np.mean(lengths) / shards)
        length = packing.choose_row_length(longest, 2 * tokens)
        length = min(
            length, max(2048, packing.round_up_to_power_of_two(tokens))
        )  # Or some shards would get no row.
        if longest > 512 and max(map(len, units)) > 1:
            length = packing.LONG_ROW  # A tree that is split pays for its trunk twice.
        length = recipe.row_length or length
        filled = math.ceil(tokens / length)
        if longest <= packing.SHORT_SEQUENCE and not recipe.row_length:
            length = packing.round_up(longest, 2)
        if length <= packing.SHORT_SEQUENCE:
            filled = math.ceil(recipe.batch_size / shards)
        per_shard = max(1, min(get_tokens_per_device(platform) // length, filled))
        rows = recipe.microbatch_rows or shards * per_shard
        # Each size is compiled, which an accelerator takes longer to repay.
        grain = 512 if platform == "cpu" else 1024
        if platform == "cpu" and recipe.row_length:
            grain = min(grain, 4 * recipe.row_length)
        return cls(rows, length, max(1, classes), shards, grain)

    def make_microbatches(self, units: Sequence[ExampleGroup]) -> tuple[list[Batch], float, int]:
        """The microbatches of these units, their total weight, and the real tokens in them."""
        tokens, targets, classes, _, soft_weights = zip(*itertools.chain(*units), strict=True)
        blocks, marks, real_tokens = packing.pack_sequences(tokens, targets, self.row_length)
        bounds = np.cumsum([0, *(block.tokens.size * self.classes for block in blocks)])
        cells = marks * self.classes + np.fromiter(itertools.chain(*classes), np.int64)
        label_weights = np.ones(len(cells))
        if any(soft_weights):
            pairs = zip(soft_weights, targets, strict=True)
            label_weights = np.concatenate([w or np.ones(len(indices)) for w, indices in pairs])
        weights = np.bincount(cells, label_weights, bounds[-1]).astype(np.float32)
        batches: list[Batch] = []
        for block, start, stop in zip(blocks, bounds, bounds[1:], strict=False):
            batches += self._split(block, weights[start:stop].reshape(*block.tokens.shape, -1))
        return batches, float(label_weights.sum()), real_tokens

    def _split(self, block: packing.Rows, weights: np.ndarray) -> Iterator[Batch]:
        count, length = block.tokens.shape
        most = self.shards * max(1, self.rows // self.shards * self.row_length // length)
        for start in range(0, count, most):
            own = weights[start : start + most]
            size = min(most, packing.round_up(len(own), self.shards * max(1, self.grain // length)))
            used = length
            if size == self.shards:
                grain = max(self.grain, length // 4 * (length > self.row_length))  # These are rare.
                used = packing.round_up(int(np.flatnonzero(own.any(axis=(0, 2)))[-1]) + 1, grain)
            own = np.concatenate([own, np.zeros((size - len(own), *own.shape[1:]), own.dtype)])
            yield Batch(
                packing.Rows(*(a[:, :used] for a in block.take(start, size))), own[:, :used]
            )
