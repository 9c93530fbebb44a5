"""Reads the `config.json` of a version 1 run directory, which has no `run.json`."""

import copy

from etils import epath

from prm import settings
from prm.errors import UserError
from prm.settings import ConfigValues

_VERSION1_WORLD = "prm.world.build:build"


def _uses_embedded_world(stored: ConfigValues) -> bool:
    """Returns whether the version 1 world supplied any input that the run reads."""
    required_keys = ["base", "teacher"] if "teacher" in stored else ["base"]
    for split in ("train", "test"):
        if not stored.get(f"{split}_pool"):
            required_keys += [f"{split}_problems", "generator"]
    return not all(stored.get(key) for key in required_keys)


def migrate_config(stored: ConfigValues, run_directory: epath.Path) -> ConfigValues:
    """Returns settings under which this release computes what version 1 did. It is idempotent."""
    migrated = copy.deepcopy(stored)
    if stored.get("prepare") == _VERSION1_WORLD:
        if _uses_embedded_world(stored):
            raise UserError(
                f"{run_directory} holds a run of an earlier release's embedded world, which cannot"
                " be continued; name a new directory with --workdir"
            )
        migrated["prepare"] = ""
    migrated.pop("world", None)
    for key, value in settings.flatten_config(stored):
        if key.endswith(".optimizer") and value == "muon" and not key.startswith("world."):
            settings.set_nested(migrated, key, "muon_unscaled")
    if "sizes" in stored:
        migrated.setdefault("version1_uniform_size", max(stored["sizes"]))
    return migrated
