"""Validates a config, and runs its experiment in a run directory."""

import dataclasses
import importlib
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from prm import files, hosts, settings
from prm.config_schema import ExperimentConfig, StudyConfig, list_recipes, parse_config
from prm.errors import UserError
from prm.experiments.run import Run
from prm.experiments.run_directory import open_run_directory
from prm.models import sharding
from prm.progress import log_message


def _import_experiment(config: ExperimentConfig) -> ModuleType:
    return importlib.import_module(f"prm.experiments.{config.experiment}")


def check_config(config: ExperimentConfig, batch_shards: int) -> None:
    """Refuses impossible settings before any work."""
    for key, recipe in list_recipes(config):
        try:
            recipe.check_mesh(batch_shards)
        except UserError as error:
            raise UserError(f"config.{key}: {error}") from None
    _import_experiment(config).check_config(config)


def run(config: ConfigDict, workdir: files.PathLike) -> dict[str, Any]:
    """Runs an experiment, or resumes it. Returns what it writes to `results.json`."""
    values = config.to_dict()
    parsed = parse_config(values)
    current_run = Run(files.make_path(workdir), sharding.make_mesh(**vars(parsed.mesh)))
    directory, mesh = current_run.directory, current_run.mesh
    if not (directory / "config.json").exists():  # A stored config may supply settings.
        check_config(parsed, sharding.count_batch_shards(mesh))
    with hosts.lock_directory(directory), hosts.handle_sigterm():
        parsed = open_run_directory(
            current_run,
            values,
            lambda merged: check_config(merged, sharding.count_batch_shards(mesh)),
        )
        log_message(
            f"Running {parsed.experiment} on {sharding.describe_mesh(mesh)}, in {directory}"
        )
        if isinstance(parsed, StudyConfig) and parsed.prepare:
            inputs = settings.import_function(parsed.prepare)(parsed, directory, mesh)
            parsed = dataclasses.replace(parsed, **inputs)
        results = _import_experiment(parsed).run_experiment(parsed, current_run)
        if hosts.is_primary_process():
            files.write_json(directory / "results.json", results)
        hosts.reduce_flags()
    return results
