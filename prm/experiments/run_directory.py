"""Ties a run directory to one config and one set of inputs, and lets its grid grow."""

import dataclasses
import json
from collections.abc import Callable

from prm import files, hosts, settings
from prm.config_schema import ExperimentConfig, parse_config
from prm.errors import UserError
from prm.experiments import migration
from prm.experiments.run import Run, fingerprint_function
from prm.progress import log_message
from prm.settings import ConfigValues

FORMAT_VERSION = 2
_RECORD_NAMES = ("config.json", "inputs.json", "run.json")
# No result depends on these beyond rounding, so a run may resume on other hardware.
_HARDWARE_KEYS = {
    *("mesh", "side_by_side", "slots", "microbatch_rows", "recompute", "people", "sizing"),
    *("checkpoint_steps", "checkpoint_minutes"),
}
# These choose which students are trained and reported, and change none of them.
_GRID_KEYS = {
    "seeds",
    "sizes",
    "series",
    "rules",
    "recommended",
    "target_size",
    "caveat",
    "preset",
    "explicit_keys",
}


def _flatten_with_defaults(values: ConfigValues) -> dict[str, object]:
    return dict(settings.flatten_config(dataclasses.asdict(parse_config(values))))


def _is_hardware_key(key: str) -> bool:
    return not _HARDWARE_KEYS.isdisjoint(key.split("."))


def _check_settings(run: Run, stored: dict[str, object], given: dict[str, object]) -> None:
    for key, value in given.items():
        if stored.get(key) != value and key not in _GRID_KEYS and not _is_hardware_key(key):
            raise UserError(
                f"{run.directory} holds another config: {key} was {stored.get(key)!r}, not"
                f" {value!r}; name a new directory with --workdir"
            )


def _merge_version1_config(run: Run, stored: ConfigValues, given: ConfigValues) -> ConfigValues:
    """Shipped defaults have changed since version 1, so stored settings replace given defaults."""
    merged = migration.migrate_config(stored, run.directory)
    stored_settings, given_settings = map(_flatten_with_defaults, (merged, given))
    defaults: dict[str, object] = {"version1_uniform_size": None}
    if given.get("preset") and given["experiment"] == stored["experiment"]:
        defaults = _flatten_with_defaults(settings.load_config(str(given["preset"])).to_dict())
    for key in given.get("explicit_keys", ()):
        defaults.pop(key, None)
    chosen = {
        key: value
        for key, value in given_settings.items()
        if not key.startswith("world")
        and (key not in defaults or defaults[key] != value or _is_hardware_key(key))
    }
    for key, value in chosen.items():
        if value == "muon" and stored_settings.get(key) == "muon_unscaled":
            chosen[key] = "muon_unscaled"
    _check_settings(run, stored_settings, chosen)
    for key, value in chosen.items():
        if key in stored_settings and stored_settings[key] != value:
            settings.set_nested(merged, key, value)
    log_message(
        f"{run.directory} is from an earlier release, and resumes with the settings stored in it"
    )
    return merged


def _fingerprint_inputs(run: Run, values: ConfigValues) -> dict[str, str]:
    fingerprints = {}
    for key, source in settings.list_input_paths(values).items():
        fingerprint = run.fingerprint_model if settings.is_model_key(key) else run.fingerprint_data
        fingerprints[key] = fingerprint(source)
    for key in ("grader", "checker"):
        if values.get(key):
            fingerprints[key] = fingerprint_function(str(values[key]))
    return fingerprints


def _check_inputs(run: Run, fingerprints: dict[str, str]) -> None:
    for key, stored_fingerprint in files.read_json(run.directory / "inputs.json").items():
        if fingerprints.get(key) != stored_fingerprint:
            raise UserError(
                f"{run.directory} holds a run on other inputs: the contents of {key} have changed;"
                " name a new directory with --workdir"
            )


def open_run_directory(
    run: Run, given: ConfigValues, check_config: Callable[[ExperimentConfig], None]
) -> ExperimentConfig:
    """Creates the run directory or checks it against `given`, and returns the config to run."""
    config_path, inputs_path, version_path = (run.directory / name for name in _RECORD_NAMES)
    values, stored = given, None
    # A run that was refused before its first stage has nothing to protect.
    is_unstarted = version_path.exists() and files.is_empty(run.directory, _RECORD_NAMES)
    if config_path.exists() and not is_unstarted:
        stored = files.read_json(config_path)
        if not version_path.exists():
            values = _merge_version1_config(run, stored, given)
        elif files.read_json(version_path)["format_version"] > FORMAT_VERSION:
            raise UserError(f"{run.directory} is from a later release; upgrade prm")
        else:
            _check_settings(run, _flatten_with_defaults(stored), _flatten_with_defaults(given))
    elif not (is_unstarted or files.is_empty(run.directory)):
        raise UserError(f"{run.directory} is not empty, and is not a run directory; name a new one")
    config = parse_config(values)
    check_config(config)
    fingerprints = _fingerprint_inputs(run, values)
    if stored and inputs_path.exists():
        _check_inputs(run, fingerprints)
    hosts.sync_processes()
    if hosts.is_primary_process():
        if stored is None:
            files.write_json(version_path, {"format_version": FORMAT_VERSION})
        if stored != json.loads(json.dumps(values)):
            files.write_json(config_path, values)
        if stored is None or not inputs_path.exists():
            files.write_json(inputs_path, fingerprints)
    return config
