"""Samples solutions, refilling each slot as soon as it finishes.

A sample's randomness depends only on the seed, its prefix, its index and the position.
"""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from prm import files
from prm.data import packing
from prm.data.formats import parse_problems
from prm.data.jsonl import ParsedRow, Record, format_location
from prm.data.records import fingerprint_problem, mark_seen, pair_with_problem_ids, split_steps
from prm.data.tokenizer import PROBLEM, Tokens
from prm.errors import UserError
from prm.grading.extraction import extract_answer
from prm.inference import decode
from prm.inference.cache import PAGE, make_abstract_cache
from prm.inference.sampling_params import Sampling
from prm.models import sharding
from prm.models.model import Model, describe_non_finite_output
from prm.models.shape import ModelConfig
from prm.progress import make_progress_bar

_STEPS_BETWEEN_REFILLS = 8
_SHORT = 32  # Samples of at most this many tokens are written in one go.
_FEWEST_SLOTS = 8  # Below this, a decode step is bound by memory bandwidth.


class Prefix(NamedTuple):
    """A problem, and the steps already written."""

    problem: Record
    steps: Sequence[str] = ()
    first_index: int = 0  # The index of its first sample, which is part of that sample's seed.


class Completion(NamedTuple):
    text: str
    finished: bool
    tokens: int


def choose_slot_count(
    shape: ModelConfig, itemsize: int, tokens: float, cache_bytes: float, most: int
) -> int:
    """The largest power of two whose caches fit."""
    fitting = int(cache_bytes // (shape.cache_values_per_token * itemsize * tokens))
    return min(most, 1 << max(0, fitting.bit_length() - 1))


class _Batch:
    """The slots and stored prompts of one job. Sample i of prefix p is job p * n + i."""

    def __init__(self, model: Model, prompts: list[Tokens], n: int, settings: Sampling) -> None:
        self.model, self.prompts, self.n, self.settings = model, prompts, n, settings
        shape, mesh, dtype = model.spec.shape, model.mesh, model.decoder.dtype
        self.limits = np.minimum(settings.max_tokens, [shape.context - len(p) for p in prompts])
        longest, tokens = max(map(len, prompts)), packing.round_up(int(self.limits.max()), 8)
        self.prompt_size = packing.round_up(longest, 128 if longest > 64 else 8)
        shards, on_cpu = sharding.count_batch_shards(mesh), sharding.get_platform(mesh) == "cpu"
        memory = sharding.get_device_bytes(mesh.devices.flat[0])
        budget = 0.35 * memory * mesh.shape["tensor"] if memory else 4 * 2**30 / shards
        most = 128 if on_cpu and shape.width > 256 else 512
        per_slot = tokens + self.prompt_size * min(1, 2 / n) * shards
        slots = settings.slots or shards * choose_slot_count(
            shape, dtype.itemsize, per_slot, budget, most
        )
        slots = packing.round_up(
            min(slots, packing.round_up_to_power_of_two(len(prompts) * n, 1)), shards
        )
        rows = min(len(prompts), slots, 2 * math.ceil(slots / n) + 1)
        self.paged = on_cpu and mesh.size == 1 and tokens > _SHORT
        self.stored, self.cache = jax.tree.map(
            lambda a: jnp.zeros(a.shape, a.dtype, device=a.sharding),
            (
                make_abstract_cache(
                    shape, mesh, dtype, rows, self.prompt_size, self.paged, shared=True
                ),
                make_abstract_cache(shape, mesh, dtype, slots, tokens, self.paged, shared=False),
            ),
        )
        self.slots = decode.Slots._make(
            [*np.zeros((6, slots), np.int32), np.zeros((slots, 2), np.uint32)]
        )._replace(own_row=np.arange(slots, dtype=np.int32))
        self.job = np.full(slots, -1)
        self.written = np.zeros((slots, tokens), np.int32)
        self.row_owner = np.full(rows, -1)
        self.next_job = 0

    def schedule_requests(self, keys: np.ndarray) -> None:
        model, slots, n = self.model, self.slots, self.n
        while self.next_job < len(self.prompts) * n and (self.job < 0).any():
            prefix, index = divmod(self.next_job, n)
            prompt = self.prompts[prefix]
            if index == 0:
                unused = np.flatnonzero(~np.isin(self.row_owner, self.job[self.job >= 0] // n))
                if not len(unused):
                    return
                self.row_owner[unused[0]] = prefix
                size = self.prompt_size
                size = (
                    min(size, packing.round_up_to_power_of_two(len(prompt), 2 * PAGE))
                    if self.paged
                    else size
                )
                padded = np.pad(np.array(prompt, np.int32), (0, size - len(prompt)))
                self.stored = decode.prefill_prompt(
                    model.decoder,
                    self.paged,
                    model.params,
                    self.stored,
                    np.int32(unused[0]),
                    padded,
                )
            free = np.flatnonzero(self.job < 0)[: n - index]
            self.job[free] = self.next_job + np.arange(len(free))
            slots.token[free], slots.length[free] = prompt[-1], 0
            slots.limit[free], slots.prompt_length[free] = self.limits[prefix], len(prompt) - 1
            slots.prompt_row[free] = np.argmax(self.row_owner == prefix)
            slots.key[free] = (keys[prefix] + (self.job[free] % n).astype(np.uint64))[:, None].view(
                np.uint32
            )
            self.next_job += len(free)

    def _next_slots(self) -> np.ndarray:
        """As a job ends, a CPU steps fewer slots: the shortest, which have furthest to go."""
        if not self.paged:
            return np.arange(len(self.job))
        busy, ending = self.job >= 0, self.next_job == len(self.prompts) * self.n
        count = packing.round_up_to_power_of_two(
            math.ceil(busy.sum() * (0.6 if ending else 1)), _FEWEST_SLOTS
        )
        return np.lexsort([self.slots.length, ~busy])[:count]

    def advance(self) -> Iterator[tuple[int, Tokens]]:
        """Writes a few tokens, and yields the (job, tokens) of each slot that ended."""
        model, slots, settings = self.model, self.slots, self.settings
        end_ids = np.array(model.spec.layout.end_ids, np.int32)
        steps = _SHORT if self.written.shape[1] <= _SHORT else _STEPS_BETWEEN_REFILLS
        chosen = self._next_slots()
        inputs = sharding.put_rows(decode.Slots(*(array[chosen] for array in slots)), model.mesh)
        tokens, self.cache = decode.decode_steps(
            *(model.decoder, steps, self.paged, model.params, self.stored, self.cache, inputs),
            *(end_ids, float(settings.temperature), float(settings.min_p)),
        )
        if (np.asarray(tokens) == decode.NOT_FINITE).any():
            raise UserError(describe_non_finite_output(model))
        new = np.full((len(self.job), steps), -1)
        new[chosen] = tokens
        slot, step = np.nonzero(new >= 0)
        self.written[slot, slots.length[slot] + step] = new[slot, step]
        slots.length[:] += (new >= 0).sum(-1, dtype=np.int32)
        slots.token[slot] = self.written[slot, slots.length[slot] - 1]
        at_an_end = np.isin(slots.token, end_ids) & (slots.length > 0)  # A prompt may end in one.
        ended = at_an_end | (slots.length >= slots.limit)
        for i in np.flatnonzero(self.job >= 0) if settings.stop else ():
            recent = new.shape[1] + 4 * max(map(len, settings.stop))  # 4 bytes to a character.
            ended[i] |= self._has_stop(self.written[i, : slots.length[i]][-recent:].tolist())
        done = np.flatnonzero(ended & (self.job >= 0))
        for job, row, length in zip(
            *(array[done].tolist() for array in (self.job, self.written, slots.length)), strict=True
        ):
            yield job, tuple(row[:length])
        self.job[done], slots.limit[done], slots.length[done] = -1, 0, 0

    def _has_stop(self, tokens: list[int]) -> bool:
        text = self.model.spec.tokenizer.decode(tokens)
        return any(stop in text for stop in self.settings.stop)


def generate_completions(
    model: Model, prefixes: Sequence[Prefix], n: int, seed: int, settings: Sampling
) -> Iterator[list[Completion]]:
    """Yields `n` continuations of each prefix, in order."""
    spec = model.spec
    if spec.shape.classes:
        raise UserError("this is a reward model; sampling needs a language model or a generator")
    if n < 1:
        raise UserError(f"the number of samples must be at least 1, not {n}")
    if not prefixes:
        return
    template = settings.prompt or PROBLEM
    texts = [(template.replace(PROBLEM, p.problem["problem"]), list(p.steps)) for p in prefixes]
    prompts = [encoded.tokens for encoded in spec.encode(texts)]
    for prefix, prompt in zip(prefixes, prompts, strict=True):
        if not 0 < len(prompt) < spec.shape.context:
            sizes = f"{len(prompt)} tokens, where the model takes 1 to {spec.shape.context - 1}"
            raise UserError(f"{format_location(prefix.problem)}: the prompt has {sizes}")
    names = [[seed, p.problem.get("unique_id"), p.problem["problem"], [*p.steps]] for p in prefixes]
    keys = np.array([int(files.hash_json(name), 16) for name in names], np.uint64)
    keys += np.array([prefix.first_index for prefix in prefixes], np.uint64)

    @functools.lru_cache(maxsize=4096)
    def finish(tokens: Tokens) -> Completion:
        ended = tokens[-1] in spec.layout.end_ids
        text = spec.tokenizer.decode(tokens[: len(tokens) - ended])
        stops = [text.find(stop) for stop in settings.stop if stop in text]
        return Completion(text[: min(stops, default=None)], ended or bool(stops), len(tokens))

    batch = _Batch(model, prompts, n, settings)
    finished: dict[int, dict[int, Completion]] = collections.defaultdict(dict)
    with make_progress_bar("sampling", total=len(prefixes) * n, unit="sample") as bar:
        for wanted in range(len(prefixes)):
            while len(finished[wanted]) < n:
                batch.schedule_requests(keys)
                ended = list(batch.advance())
                for job, tokens in ended:
                    finished[job // n][job % n] = finish(tokens)
                bar.update(len(ended))
            yield [completion for _, completion in sorted(finished.pop(wanted).items())]


def list_prefixes(problems: Iterable[Record], n: int) -> list[Prefix]:
    """A problem that is listed again continues its sample indices, so no seed is reused."""
    sample_counts: collections.Counter[str] = collections.Counter()
    prefixes = []
    for key, problem in pair_with_problem_ids(parse_problems(problems)):
        prefixes.append(Prefix(problem, first_index=sample_counts[key]))
        sample_counts[key] += n
    return prefixes


def sample_prefixes(
    model: Model, prefixes: Sequence[Prefix], n: int, seed: int, settings: Sampling
) -> Iterator[Record]:
    all_completions = generate_completions(model, prefixes, n, seed, settings)
    for (problem, _, first_index), completions in zip(prefixes, all_completions, strict=True):
        shared = {k: v for k, v in problem.items() if k not in ("answer", "solution")}
        shared["ground_truth_answer"] = problem.get("answer")
        is_seen = fingerprint_problem(problem["problem"]) in model.spec.seen
        shared = mark_seen(shared, "generator", is_seen)
        fields = {
            completion: {
                "steps": split_steps(completion.text, model.spec.layout.separator),
                "answer": extract_answer(completion.text) if completion.finished else None,
                "finish_reason": "stop" if completion.finished else "length",
            }
            for completion in set(completions)
        }
        for index, completion in enumerate(completions, start=first_index):
            row = ParsedRow(shared, **fields[completion], sample_index=index)
            row.origin = format_location(problem)
            yield row


def sample(
    model: Model,
    problems: Iterable[Record],
    n: int,
    seed: int = 0,
    settings: Sampling = Sampling(),
) -> Iterator[Record]:
    """Yields `n` samples of each problem, in order."""
    return sample_prefixes(model, list_prefixes(problems, n), n, seed, settings)
