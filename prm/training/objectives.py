"""What each objective supervises, and its loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from prm.data.jsonl import Record, format_location
from prm.data.packing import Rows, find_largest_divisor
from prm.data.records import (
    get_solution_text,
    get_steps,
    is_cut_off,
    list_labelled_steps,
    require_field,
)
from prm.data.tokenizer import PROBLEM, Tokens
from prm.errors import UserError
from prm.models.attention import make_tree_attention
from prm.models.decoder import Decoder, Params, compute_logits
from prm.models.model import ModelMetadata
from prm.models.sharding import constrain_sharding
from prm.training.recipe import Recipe

CLASSES = {"lm": 0, "generator": 0, "orm": 2, "prm": 3}
HISTOGRAM_BINS = 2**14
_MAX_LOG_ODDS = 30
LOGITS_AT_ONCE = 2**24  # For each row.


class Example(NamedTuple):
    tokens: Tokens
    targets: Sequence[int]  # Indices of the supervised tokens.
    classes: Sequence[int]  # Their classes; 0 for a language model, which predicts the token.
    source: Record
    loss_weights: Sequence[float] | None = None  # For each target; 1 by default.


class Batch(NamedTuple):
    rows: Rows
    weights: Any  # [row, token, class], summed over the solutions that share the token.


def derive_metadata(base: ModelMetadata, objective: str, separator: str | None) -> ModelMetadata:
    """The model that training `base` for this objective gives."""
    shape, layout, classes = base.shape, base.layout, CLASSES[objective]
    if shape.classes and not classes:
        raise UserError(f"a reward model cannot be trained as {objective}; start from its base")
    if classes and base.objective != objective:
        shape = dataclasses.replace(shape, classes=classes, hidden_head=False)
        layout = dataclasses.replace(layout, prompt=PROBLEM, separator_after_prompt=True)
    layout = dataclasses.replace(layout, separator=separator or layout.separator)
    return dataclasses.replace(base, shape=shape, layout=layout, objective=objective)


def _make_document_examples(
    spec: ModelMetadata, records: Sequence[Record], limit: int
) -> list[Example]:
    """Long documents become windows that overlap by a token, so that each is predicted once."""
    texts = [
        r["problem"] + spec.layout.separator + get_solution_text(r)
        if r.get("problem")
        else get_solution_text(r)
        for r in records
    ]
    start = () if spec.layout.start_id is None else (spec.layout.start_id,)
    examples = []
    for record, body in zip(records, spec.tokenizer.encode(texts), strict=True):
        tokens = start + body + spec.layout.end_ids[:1]
        for offset in range(0, len(tokens) - 1, limit - 1):
            window = tokens[offset : offset + limit]
            examples.append(Example(window, range(1, len(window)), bytes(len(window) - 1), record))
    return examples


def _list_step_labels(
    record: Record, step_count: int, recipe: Recipe
) -> tuple[list[tuple[int, int]], list[float] | None]:
    """Returns (step index, rating) pairs and their weights. A soft rating gives two pairs."""
    field = "ratings" if record.get("soft_ratings") is None else "soft_ratings"
    if len(ratings := require_field(record, field)) != step_count:
        raise UserError(
            f"{format_location(record)}: {step_count} steps, but {len(ratings)} {field}"
        )
    if field == "ratings":
        return list_labelled_steps(
            record, recipe.neutral_label, recipe.train_after_first_error
        ), None
    labels, loss_weights = [], []
    for index, probability in enumerate(ratings):
        if probability is not None:
            labels += [(index, 1), (index, -1)]
            loss_weights += [probability, 1 - probability]
    return labels, loss_weights


def make_examples(
    spec: ModelMetadata, records: Sequence[Record], recipe: Recipe, window: int
) -> list[Example]:
    """One example for each record that has something to teach."""
    objective = spec.objective
    if objective == "lm":
        return _make_document_examples(spec, records, window)
    solutions = [
        (require_field(r, "problem"), get_steps(r, spec.layout.separator)) for r in records
    ]
    examples = []
    for record, (tokens, prompt, ends) in zip(records, spec.encode(solutions), strict=True):
        targets: Sequence[int]
        classes: Sequence[int]
        loss_weights = None
        if objective == "prm":
            labels, loss_weights = _list_step_labels(record, len(ends), recipe)
            targets = [ends[step] for step, _ in labels]
            # A two-class head has no neutral, which the paper counts as positive.
            classes = [min(rating + 1, spec.shape.classes - 1) for _, rating in labels]
            tokens = tokens[: targets[-1] + 1] if targets else ()
        else:
            if objective == "generator" and not is_cut_off(record):
                tokens += spec.layout.end_ids[:1]
            targets = range(prompt, len(tokens))
            label = int(require_field(record, "is_correct")) if objective == "orm" else 0
            classes = bytes([label]) * len(targets)
        if targets:
            examples.append(Example(tokens, targets, classes, record, loss_weights))
    return examples


def _compute_language_model_totals(
    decoder: Decoder, params: Params, hidden_BTD: jax.Array, batch: Batch
) -> jax.Array:
    """Each token is predicted from its parent, a slice of the row at a time."""
    count, length, _ = hidden_BTD.shape
    parent_BTD = jnp.take_along_axis(hidden_BTD, batch.rows.parents[..., None], axis=1)

    def totals(inputs: tuple[jax.Array, ...]) -> jax.Array:
        hidden, tokens, weights = inputs
        logits = constrain_sharding(
            compute_logits(params, hidden), decoder.mesh, "batch", None, "vocabulary"
        )
        chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
        loss, right = jax.nn.logsumexp(logits, axis=-1) - chosen, chosen >= logits.max(-1)
        return jnp.stack([(weights * loss).sum(), (weights * right).sum()])

    inputs = parent_BTD, batch.rows.tokens, batch.weights[..., 0]
    most = max(1, LOGITS_AT_ONCE // decoder.shape.vocabulary)
    if length <= most:
        return totals(inputs)  # type: ignore[arg-type]
    size = find_largest_divisor(length, most)
    slices = tuple(x.reshape(count, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in inputs)
    return jax.lax.map(jax.checkpoint(totals), slices).sum(0)


def _compute_hidden_states(decoder: Decoder, params: Params, rows: Rows) -> jax.Array:
    attend = make_tree_attention(rows.ends, decoder.mesh)  # type: ignore[arg-type]
    return decoder.compute_hidden_states(params, rows.tokens, rows.positions, attend)[0]


def _compute_reward_totals(log_probs: jax.Array, weights: jax.Array) -> jax.Array:
    predicted = jax.nn.one_hot(log_probs.argmax(-1), log_probs.shape[-1])
    return jnp.stack([-(weights * log_probs).sum(), (weights * predicted).sum()])


def compute_loss_totals(decoder: Decoder, params: Params, batch: Batch) -> jax.Array:
    """The weighted sums of the loss and of right predictions. The caller divides, once."""
    hidden_BTD = _compute_hidden_states(decoder, params, batch.rows)
    if not decoder.shape.classes:
        return _compute_language_model_totals(decoder, params, hidden_BTD, batch)
    return _compute_reward_totals(
        jax.nn.log_softmax(compute_logits(params, hidden_BTD)), batch.weights
    )


def compute_validation_totals(
    decoder: Decoder, params: Params, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """Returns `compute_loss_totals`, and a histogram of the negative class's log-odds.

    The histogram is [bin, (negative labels, other labels)], and its upper half is P(negative)
    above 0.5. Histograms add up across batches and devices, so no scores are gathered.
    """
    histogram = jnp.zeros((HISTOGRAM_BINS, 2))
    if not decoder.shape.classes:
        return compute_loss_totals(decoder, params, batch), histogram
    hidden_BTD = _compute_hidden_states(decoder, params, batch.rows)
    log_probs = jax.nn.log_softmax(compute_logits(params, hidden_BTD))
    log_odds = log_probs[..., 0] - jax.nn.logsumexp(log_probs[..., 1:], axis=-1)
    # arcsinh keeps the bins fine near 0, where a fresh head's scores lie.
    position = jnp.arcsinh(100 * log_odds) / jnp.arcsinh(100 * _MAX_LOG_ODDS)
    bins = jnp.clip(jnp.floor((position + 1) * HISTOGRAM_BINS / 2), 0, HISTOGRAM_BINS - 1)
    weights = jnp.stack([batch.weights[..., 0], batch.weights[..., 1:].sum(-1)], axis=-1)
    return _compute_reward_totals(log_probs, batch.weights), histogram.at[bins.astype(int)].add(
        weights
    )
