"""One model from a config: on files, or on fresh samples from a generator."""

from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath
from jax.sharding import Mesh

from prm.config_schema import TrainingConfig
from prm.data.formats import read_problems
from prm.data.jsonl import Record
from prm.data.records import find_shared_problems, is_finished
from prm.errors import UserError
from prm.experiments.pool import sample_pool
from prm.experiments.run import Run
from prm.models import store
from prm.progress import log_message
from prm.training.inputs import read_training_data
from prm.training.loop import train


def check_config(config: TrainingConfig) -> None:
    required_keys = ["model", "data", "generator"] if config.samples else ["model", "data"]
    for key in required_keys:
        if not getattr(config, key):
            raise UserError(f"{key} is not set; pass --config.{key}=...")
    if config.generator and not config.samples:
        raise UserError("samples must be at least 1")
    config.train.check_objective(config.objective)


def train_from_config(
    config: TrainingConfig,
    output_directory: epath.Path,
    mesh: Mesh,
    held_out: Iterable[Record] = (),
    sample_paths: Sequence[epath.Path] = (),
) -> None:
    """Trains on `sample_paths` if there are any, and otherwise on `config.data`."""
    if store.is_saved(output_directory):
        return
    objective = config.objective
    excluded = [*held_out, *read_problems(config.exclude or ())]
    records = read_training_data(objective, sample_paths or config.data, excluded)
    if sample_paths and objective == "orm":
        records = list(filter(is_finished, records))
    elif sample_paths:
        records = [sample for sample in records if sample["is_correct"]]
    validation = read_training_data(objective, config.validation or ())
    if leaked_ids := set(map(id, find_shared_problems(validation, records))):
        log_message(
            f"left out: {len(leaked_ids)} validation rows whose problem is in the training data"
        )
        validation = [row for row in validation if id(row) not in leaked_ids]
    train(objective, records, config.model, output_directory, config.train, mesh, validation)


def run_experiment(config: TrainingConfig, run: Run) -> dict[str, Any]:
    sample_paths = []
    if config.samples:
        problems = read_problems(config.data)
        pool = sample_pool(run, config, "samples", problems, config.samples, config.train.seed)
        sample_paths = pool.stage.shard_paths
    output_directory = run.directory / "models" / config.objective
    train_from_config(config, output_directory, run.mesh, sample_paths=sample_paths)
    training = store.read_manifest(output_directory)["training"]
    return {"training": training, "summary": f"Saved {output_directory}"}
