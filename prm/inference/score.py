"""Scores solutions with a reward model: every step's probabilities, in one pass."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from prm.analysis.scoring_rules import check_score_name, get_probs_field
from prm.data import packing
from prm.data.formats import parse_samples
from prm.data.jsonl import Record, copy_with_fields, format_location
from prm.data.records import (
    batch_samples,
    fingerprint_problem,
    get_steps,
    has_ratings,
    mark_seen,
    require_field,
)
from prm.errors import UserError
from prm.models import sharding
from prm.models.attention import make_tree_attention
from prm.models.decoder import Decoder, Params, compute_logits
from prm.models.model import Model, ModelMetadata, describe_non_finite_output
from prm.progress import log_message, make_progress_bar


def get_tokens_per_device(platform: str) -> int:
    """Enough to keep the matrix units busy; on a CPU, more would only fall out of the cache."""
    return 2048 if platform == "cpu" else 8192


@functools.partial(jax.jit, static_argnums=0)
def score_step(decoder: Decoder, params: Params, rows: packing.Rows) -> jax.Array:
    attend = make_tree_attention(rows.ends, decoder.mesh)  # type: ignore[arg-type]
    return compute_logits(
        params, decoder.compute_hidden_states(params, rows.tokens, rows.positions, attend)[0]
    )


@dataclasses.dataclass(frozen=True)
class PreparedBatch:
    """Packed solutions, which any model with the same tokenizer and layout can score."""

    packed: packing.Packed
    bounds: np.ndarray  # Solution i's steps are bounds[i]:bounds[i + 1].


def get_model_steps(spec: ModelMetadata, sample: Record, separator: str | None = None) -> list[str]:
    """Returns the given `steps`. Steps that another model split from `text` are split afresh."""
    if sample.get("steps_from_text") and sample.get("text") and not has_ratings(sample):
        sample = copy_with_fields(sample, steps=None)
    return get_steps(sample, separator or spec.layout.separator)


def _check_length(spec: ModelMetadata, sample: Record, token_count: int, max_length: int) -> None:
    if token_count > (limit := max_length or spec.shape.context):
        raise UserError(
            f"{format_location(sample)}: too long: {token_count} tokens, where the"
            f" model takes {limit}; remove the row, or raise --max-length"
        )


def check_scorable(
    spec: ModelMetadata, sample: Record, max_length: int = 0, separator: str | None = None
) -> None:
    """Raises what scoring `sample` would. It tokenizes only a sample that could be too long."""
    problem, steps = require_field(sample, "problem"), get_model_steps(spec, sample, separator)
    text = spec.layout.separator.join([spec.layout.prompt, problem, *steps, ""])
    # A token has at least one byte, apart from a start token and a leading space for each piece.
    if len(text.encode(errors="replace")) + 2 * len(steps) + 8 > (max_length or spec.shape.context):
        _check_length(spec, sample, len(spec.encode([(problem, steps)])[0].tokens), max_length)


def prepare_batch(
    spec: ModelMetadata,
    samples: Sequence[Record],
    max_length: int = 0,
    all_steps: Sequence[list[str]] | None = None,
) -> PreparedBatch:
    all_steps = all_steps or [get_steps(sample, spec.layout.separator) for sample in samples]
    # A blank solution needs one position, so that each solution has some.
    encoded = spec.encode(
        (require_field(sample, "problem"), steps or [""])
        for sample, steps in zip(samples, all_steps, strict=True)
    )
    lengths = [len(solution.tokens) for solution in encoded]
    for sample, token_count in zip(samples, lengths, strict=True):
        _check_length(spec, sample, token_count, max_length)
    longest = max(lengths, default=1)
    length = packing.choose_row_length(longest, sum(lengths))
    if longest <= packing.SHORT_SEQUENCE:
        length = min(length, packing.round_up_to_power_of_two(packing.SHORT_SEQUENCE))
    marks = [solution.step_ends for solution in encoded]
    packed = packing.pack_sequences([solution.tokens for solution in encoded], marks, length)
    return PreparedBatch(packed, np.cumsum([0, *map(len, marks)]))


def compute_step_log_probs(model: Model, prepared: PreparedBatch) -> np.ndarray:
    """[steps of all solutions, classes], in float64."""
    if not model.spec.shape.classes:
        raise UserError("this is a language model, with no reward head; see `prm train prm`")
    mesh, classes = model.mesh, model.spec.shape.classes
    shards, tokens = (
        sharding.count_batch_shards(mesh),
        get_tokens_per_device(sharding.get_platform(mesh)),
    )
    batches = []
    for block in prepared.packed.blocks:
        count, length = block.tokens.shape
        size = shards * min(
            max(1, tokens // length), packing.round_up_to_power_of_two(math.ceil(count / shards), 1)
        )
        batches += [(block, start, size) for start in range(0, count, size)]
    logits: list[Any] = [np.zeros((1, 0, classes), np.float32)]
    for block, start, size in make_progress_bar("scoring", batches, unit="batch"):
        inputs = sharding.put_rows(block.take(start, size), mesh)
        logits.append(score_step(model.decoder, model.params, inputs))
        logits[-2] = np.asarray(logits[-2])  # One batch late, so that the device stays busy.
    real_rows = [0, *(len(block.tokens) - start for block, start, _ in batches)]
    flat = [np.asarray(a)[:n].reshape(-1, classes) for a, n in zip(logits, real_rows, strict=True)]
    marked = np.concatenate(flat)[prepared.packed.marks]
    if not np.isfinite(marked).all():
        raise UserError(describe_non_finite_output(model))
    shifted = marked.astype(np.float64) - marked.max(-1, keepdims=True)
    # log1p keeps two confident steps apart, where a plain log-softmax rounds both to zero.
    others = np.exp(np.sort(shifted, axis=-1)[:, :-1]).sum(-1, keepdims=True)
    return shifted - np.log1p(others)


def compute_log_scores(objective: str, log_probs: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Each solution's log score: an ORM's last token, or a PRM's product of P(not negative)."""
    good = np.logaddexp.reduce(log_probs[:, 1:], axis=-1)
    return good[bounds[1:] - 1] if objective == "orm" else np.add.reduceat(good, bounds[:-1])


def mark_seen_samples(
    spec: ModelMetadata, samples: Iterable[Record], name: str
) -> Iterator[Record]:
    for sample in samples:
        yield mark_seen(
            sample, name, fingerprint_problem(require_field(sample, "problem")) in spec.seen
        )


def _describe_steps(sample: Record, steps: list[str], name: str) -> Record:
    """Returns the fields that store `steps`, and leave other per-step fields aligned."""
    if sample.get("steps") == steps:
        return {f"{name}_steps": None} if sample.get(f"{name}_steps") else {}
    per_step = {
        field: len(value)
        for field, value in sample.items()
        if field.endswith(("rating_probs", "ratings")) and field != get_probs_field(name) and value
    }
    if sample.get("steps") is not None and per_step:
        return {f"{name}_steps": steps}
    for field, count in per_step.items():
        if count != len(steps):
            raise UserError(
                f"{format_location(sample)}: `text` has {len(steps)} steps, but `{field}`"
                f" has {count};"
                " give `steps`, or pass --separator"
            )
    return {"steps": steps, "steps_from_text": True}


def score(
    model: Model,
    samples: Iterable[Record],
    name: str | None = None,
    max_length: int = 0,
    separator: str | None = None,
) -> Iterator[Record]:
    """Sets `rating_probs` and `prm_score`, or `orm_score`; with a name, `NAME_score`.

    `separator` splits `text` into steps, in place of the model's own. A blank solution scores 0.
    """
    spec = model.spec
    name = name or spec.objective
    check_score_name(name)
    steps_field, unsplit_count = get_probs_field(name), 0
    for batch in batch_samples(mark_seen_samples(spec, parse_samples(samples), name), 8192):
        all_steps = [get_model_steps(spec, sample, separator) for sample in batch]
        prepared = prepare_batch(spec, batch, max_length, all_steps)
        log_probs = compute_step_log_probs(model, prepared)
        scores = np.exp(compute_log_scores(spec.objective, log_probs, prepared.bounds)).tolist()
        probs = [
            {"-1": p[0], "0": p[1] if len(p) == 3 else 0.0, "1": p[-1]}
            for p in np.exp(log_probs).tolist()
        ]
        starts = prepared.bounds[:-1].tolist()
        for sample, steps, value, start in zip(batch, all_steps, scores, starts, strict=True):
            is_blank = not any(map(str.strip, steps))
            fields: Record = {f"{name}_score": 0.0 if is_blank else min(value, 1.0)}
            if spec.objective == "prm":
                fields |= _describe_steps(sample, steps, name)
                fields[steps_field] = probs[start : start + len(steps)]
                unsplit_count += "text" in sample and len(steps) == 1 and "\n" in steps[0]
            elif steps_field in sample:
                fields[steps_field] = None  # They were another model's.
            yield copy_with_fields(sample, **fields)
    if unsplit_count:
        log_message(
            f"{unsplit_count} solutions have several lines but only one step; if each line is a"
            " step, pass --separator '\\n'"
        )
