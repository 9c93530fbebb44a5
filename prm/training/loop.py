"""The one training loop."""

import contextlib
import dataclasses
import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from prm import files, hosts
from prm.analysis.processbench import compute_weighted_auc
from prm.data.formats import parse_samples
from prm.data.jsonl import Record, format_location
from prm.data.records import find_shared_problems, fingerprint_problem
from prm.errors import PreemptedError, UserError
from prm.models import sharding, store
from prm.models.decoder import Decoder, Params
from prm.models.model import Model, ModelMetadata, init_missing_params, resolve_dtype
from prm.models.shape import ModelConfig
from prm.progress import log_message, make_progress_bar
from prm.training import batches, checkpoints
from prm.training.batches import ExampleGroup, MicrobatchConfig
from prm.training.objectives import CLASSES, derive_metadata
from prm.training.recipe import STEP_LABEL_KEYS, Recipe
from prm.training.step import Step, is_trained, merge_lora

# These change how a run is computed or reported, but not its result beyond rounding.
_INCIDENTAL = (
    *("microbatch_rows", "recompute", "log_every", "validate_every"),
    *("checkpoint_steps", "checkpoint_minutes"),
)
_JOB_VERSION = 2
_LEARNED_FROM = ("problem", "steps", "text", "ratings", "is_correct", "tree", "finish_reason")


def train(
    objective: str,
    records: Sequence[Record],
    base: files.PathLike,
    output: files.PathLike,
    recipe: Recipe = Recipe(),
    mesh: Mesh | None = None,
    validation: Sequence[Record] = (),
) -> None:
    """Trains `base` and saves the model in `output`. Called again, it resumes or does nothing."""
    if objective not in CLASSES:
        raise UserError(f"no objective is called {objective!r}; choose from {', '.join(CLASSES)}")
    mesh, directory = mesh or sharding.make_mesh(), files.make_path(output)
    recipe.check_objective(objective)
    recipe.check_mesh(sharding.count_batch_shards(mesh))
    if recipe.optimizer == "muon" and _read_job(directory).get("optimizer") == "muon_unscaled":
        recipe = dataclasses.replace(recipe, optimizer="muon_unscaled")
    spec = derive_metadata(store.load_spec(base), objective, recipe.separator)
    sharding.check_heads(spec.shape, mesh.shape["tensor"])
    records, validation = list(parse_samples(records)), list(parse_samples(validation))
    _check_validation_overlap(records, validation)
    units = batches.make_example_groups(spec, records, recipe)
    held_out = batches.make_example_groups(spec, validation, recipe) if validation else []
    problems = {example.source.get("problem") for unit in units for example in unit}
    seen = spec.seen | {fingerprint_problem(problem) for problem in problems if problem}
    spec = dataclasses.replace(spec, seen=seen)
    job = _describe_job(objective, records, base, recipe)
    with hosts.lock_directory(directory):
        _validate_output_directory(directory, job)
        if store.is_saved(directory):
            return
        if threading.current_thread() is threading.main_thread():
            log_message(
                f"Training {objective} on {len(units)} examples, on {sharding.describe_mesh(mesh)}"
            )
        with hosts.handle_sigterm():
            params, summary = _run_training_steps(
                spec, base, units, held_out, recipe, mesh, directory
            )
            store.save_model(Model(spec, params, mesh), directory, job | summary)
        if hosts.is_primary_process():
            (directory / "checkpoints").rmtree(missing_ok=True)


def _check_validation_overlap(records: Sequence[Record], validation: Sequence[Record]) -> None:
    if leaked := find_shared_problems(validation, records):
        raise UserError(
            f"{format_location(leaked[0])}: {len(leaked)} validation rows have a problem"
            " that is also in the"
            " training data; pass the validation files to --exclude too"
        )


def _describe_job(
    objective: str, records: Sequence[Record], base: files.PathLike, recipe: Recipe
) -> dict[str, Any]:
    data = hashlib.sha256()
    for record in records:
        data.update(json.dumps([record.get(field) for field in _LEARNED_FROM]).encode())
        if record.get("soft_ratings") is not None:
            data.update(json.dumps(record["soft_ratings"]).encode())
    settings = {k: v for k, v in dataclasses.asdict(recipe).items() if k not in _INCIDENTAL}
    inputs = {"base": store.fingerprint_model(base), "data": data.hexdigest()[:16]}
    return {"job_version": _JOB_VERSION, "objective": objective, **inputs, **settings}


def _read_job(output_directory: epath.Path) -> dict[str, Any]:
    """Returns the stored `job.json` in the current version, or nothing if there is none."""
    if not (output_directory / "job.json").exists():
        return {}
    job = files.read_json(output_directory / "job.json")
    if "job_version" not in job:
        job |= {key: getattr(Recipe, key) for key in STEP_LABEL_KEYS}
        if job.get("optimizer") == "muon":  # Version 1 had no factor for a matrix's shape.
            job["optimizer"] = "muon_unscaled"
    return job


def _validate_output_directory(directory: epath.Path, job: dict[str, Any]) -> None:
    """Refuses a directory that holds anything but this job."""
    record = directory / "job.json"
    if record.exists():
        earlier = _read_job(directory)
        if changed := [key for key in earlier if earlier[key] != job.get(key)]:
            raise UserError(
                f"{directory} holds a run with another {changed[0]}; choose a new directory"
            )
    elif not files.is_empty(directory):
        raise UserError(f"{directory} is not empty; choose a new directory")
    hosts.reduce_flags()
    if hosts.is_primary_process() and not record.exists():
        files.write_json(record, job)


def _load_initial_params(
    spec: ModelMetadata, base: files.PathLike, recipe: Recipe, mesh: Mesh
) -> tuple[Params, Params]:
    """The weights to train, and the frozen ones. A reward head is fresh unless it is resumed."""
    loaded = store.load_model(base, recipe.dtype if recipe.lora_rank else "float32", mesh)
    same_head = loaded.spec.objective == spec.objective
    kept = {k: v for k, v in loaded.params.items() if same_head or not k.startswith("head")}
    shape = dataclasses.replace(spec.shape, lora_rank=recipe.lora_rank)
    weights = init_missing_params(shape, mesh, recipe.seed, kept)
    trained = {k: v for k, v in weights.items() if is_trained(k, recipe.lora_rank)}
    return trained, {k: v for k, v in weights.items() if k not in trained}


def make_step(shape: ModelConfig, recipe: Recipe, mesh: Mesh, dtype: Any) -> Step:
    shape = dataclasses.replace(shape, lora_rank=recipe.lora_rank)
    recompute = recipe.should_recompute(shape.parameters)
    return Step(
        Decoder(shape, mesh, jnp.dtype(dtype), recompute),
        *(recipe.optimizer, recipe.embedding_rate_scale, recipe.weight_decay, recipe.clip_norm),
    )


@contextlib.contextmanager
def _open_metrics_log(directory: epath.Path, start: int) -> Iterator[Callable[..., None]]:
    if not hosts.is_primary_process():
        yield lambda *_, **__: None
        return
    from tensorboardX import SummaryWriter

    def log(step: int, group: str, **metrics: float) -> None:
        for name, value in metrics.items():
            writer.add_scalar(f"{group}/{name}", value, step)

    with SummaryWriter(
        str(directory / "tensorboard"),
        purge_step=start + 1,
        flush_secs=30,
        filename_suffix=f".{start:09}",
    ) as writer:
        yield log


def _run_training_steps(
    spec: ModelMetadata,
    base: files.PathLike,
    units: list[ExampleGroup],
    held_out: list[ExampleGroup],
    recipe: Recipe,
    mesh: Mesh,
    directory: epath.Path,
) -> tuple[Params, dict[str, Any]]:
    step = make_step(spec.shape, recipe, mesh, resolve_dtype(recipe.dtype))
    layout = MicrobatchConfig.choose(units + held_out, recipe, spec.shape.classes, mesh)
    drawn = recipe.count_examples(spec.objective, len(units))
    steps = math.ceil(drawn / recipe.batch_size)

    trained, frozen = _load_initial_params(spec, base, recipe, mesh)
    state, sums = step.start(trained)
    del trained
    state, start = checkpoints.restore_checkpoint(directory / "checkpoints", state)
    if start:
        log_message(f"{directory.name}: resuming at step {start} of {steps}")
    summary: dict[str, Any] = {"steps": steps, "units": len(units)}
    pending_metrics: list[tuple[int, Any, dict[str, float]]] = []
    saved_at = time.monotonic()

    def read_metrics(keep: int) -> None:
        while len(pending_metrics) > keep:
            number, array, known = pending_metrics.pop(0)
            loss, accuracy, norm = np.asarray(array).tolist()
            if not math.isfinite(loss + norm):
                raise UserError(f"the loss is not finite at step {number}; lower learning_rate")
            summary["loss"] = loss
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            if number % recipe.log_every == 0 or number == steps:
                log(number, "train", loss=loss, accuracy=accuracy, gradient_norm=norm, **known)

    with (
        _open_metrics_log(directory, start) as log,
        make_progress_bar(directory.name, total=steps - start) as bar,
    ):
        for done in range(start + 1, steps + 1):
            position = min(done * recipe.batch_size, drawn)
            chosen = batches.sample_indices(
                len(units), recipe.seed, (done - 1) * recipe.batch_size, position
            )
            microbatches, weight, tokens = layout.make_microbatches([units[i] for i in chosen])
            for batch in microbatches:
                sums = step.accumulate(sums, state.params, frozen, sharding.put_rows(batch, mesh))
            rate = recipe.get_learning_rate(done - 1, steps)
            state, sums, metrics = step.update(state, sums, weight, rate)
            padding = 1 - tokens / sum(batch.rows.tokens.size for batch in microbatches)
            pending_metrics.append(
                (done, metrics, {"rate": rate, "tokens": tokens, "padding": padding})
            )
            # One step late, so that the next batch is packed while the device works.
            read_metrics(keep=int(done < steps))
            bar.update()

            if held_out and (done % recipe.validate_every == 0 or done == steps):
                summary["validation"] = _compute_validation_metrics(
                    step, frozen | state.params, layout, held_out
                )
                log(done, "validation", **summary["validation"])
                log_message(f"step {done}: validation {summary['validation']}")
            overdue = time.monotonic() - saved_at > 60 * recipe.checkpoint_minutes
            due = overdue or (recipe.checkpoint_steps > 0 and done % recipe.checkpoint_steps == 0)
            stop, due = hosts.reduce_flags(hosts.stop_requested.is_set(), due)
            if (stop or due) and done < steps:
                read_metrics(keep=0)
                checkpoints.save_checkpoint(directory / "checkpoints", state, done, position)
                saved_at = time.monotonic()
                if stop:
                    raise PreemptedError(f"stopped by a signal, and saved step {done}")
    return merge_lora(frozen | state.params), summary


def _compute_validation_metrics(
    step: Step, params: Params, layout: MicrobatchConfig, units: list[ExampleGroup]
) -> dict[str, float]:
    microbatches, weight, _ = layout.make_microbatches(units)
    mesh = step.decoder.mesh
    results = [step.evaluate(params, sharding.put_rows(batch, mesh)) for batch in microbatches]
    totals, histogram = (np.sum(parts, axis=0, dtype=float) for parts in zip(*results, strict=True))
    metrics = {"loss": totals[0] / weight, "accuracy": totals[1] / weight}
    negative, other = histogram.T
    if negative.any() and other.any():
        metrics["auc"] = compute_weighted_auc(negative, other)
        metrics["negative_recall"] = negative[len(negative) // 2 :].sum() / negative.sum()
    return {name: round(float(value), 5) for name, value in metrics.items()}
