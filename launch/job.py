"""A job: the command that every worker runs, checked before anything is paid for."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from prm.errors import UserError
from prm.launch.slices import Slice, parse_slice


@dataclass(frozen=True)
class Job:
    hardware: Slice
    workdir: str
    command: list[str]  # Run from the root of the bundle.
    config_file: Path | None  # The user's own, which travels in the bundle.


def check_workdir(workdir: str) -> str:
    # gcloud storage reads *, ?, [ and # as patterns and versions.
    if not re.fullmatch(r"gs://[a-z0-9][-\w.]*(/[^*?\[\]#\x00-\x1f]*)?", workdir):
        raise UserError(f"--workdir {workdir!r} must be gs://BUCKET/FOLDER, without any of *?[]#")
    return workdir.rstrip("/")


def get_cache_directory(workdir: str) -> str:
    return f"{workdir}/compilation_cache"


def prepare_job(
    spec: str, tpu: str, workdir: str, overrides: Mapping[str, str] | None = None
) -> Job:
    """The job for a config on a slice. Refuses one that would fail there."""
    # These import JAX, which status, logs and stop do without.
    from prm.config_schema import parse_config
    from prm.experiments.runner import check_config
    from prm.launch.plan import plan
    from prm.settings import is_model_key, list_config_names, list_input_paths, load_config

    hardware, workdir, overrides = parse_slice(tpu), check_workdir(workdir), overrides or {}
    config = load_config(spec, overrides)
    for key, value in list_input_paths(config).items():
        hub_name = is_model_key(key) and value[0] not in "/.~" and not os.path.exists(value)
        if not (hub_name or value.startswith(("gs://", "tfds:", "hf:"))):
            flag = f"--config.{key.partition('[')[0]}"
            raise UserError(
                f"{key} is the local path {value}, which workers cannot read: copy it to the "
                f"bucket with `gcloud storage cp -r`, and pass {flag}=gs://..."
            )
    for key in ("grader", "checker", "prepare"):
        value = config.get(key)
        hook = re.fullmatch(r"(\w+)[\w.]*:\w+", str(value))  # module:function
        if hook and hook[1] != "prm" and PathFinder.find_spec(hook[1], [os.getcwd()]):
            raise UserError(f"{key} is {value}, which workers lack: move it into the prm package")
    sizing = plan(config, hardware)
    if not sizing.fits:
        raise UserError(
            f"{spec} does not fit on {hardware.name}: it needs {sizing.gib_per_chip:.1f} GiB "
            f"per chip, of {hardware.gib_per_chip:g}. {sizing.advice}".strip()
        )
    check_config(parse_config(config.to_dict()), sizing.mesh["data"] * sizing.mesh["fsdp"])
    if config.get("labeller") == "people":
        raise UserError("people's ratings need a local --workdir; use `prm run`")

    name, colon, variant = spec.partition(":")
    path = Path(name).expanduser()
    config_file = None if name in list_config_names() else path
    if config_file:
        spec = f"config/{config_file.name}{colon}{variant}"
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    command = ["prm", "run", "--config", spec, "--workdir", workdir, "--distributed", *flags]
    return Job(hardware, workdir, command, config_file)
