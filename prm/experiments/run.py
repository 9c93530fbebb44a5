"""What every experiment is given: its directory, its mesh, and the identities of its inputs."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping

from etils import epath
from jax.sharding import Mesh

from prm import files, settings
from prm.data.jsonl import Record
from prm.data.sources import fingerprint_source
from prm.models import store
from prm.stages import Stage, run_stage


class Run:
    def __init__(self, directory: epath.Path, mesh: Mesh) -> None:
        self.directory, self.mesh = directory, mesh
        # A Hugging Face model's fingerprint reads all its weights, so it is computed once.
        self.fingerprint_model = functools.cache(store.fingerprint_model)
        self.fingerprint_data = functools.cache(fingerprint_source)

    def run_stage(
        self,
        name: str,
        cache_key: Mapping[str, object],
        shard_count: int,
        compute_shard: Callable[[int], Iterable[Record]],
    ) -> Stage:
        return run_stage(self.directory / "stages" / name, cache_key, shard_count, compute_shard)


def fingerprint_function(name: str) -> str:
    """Identifies a `module:function` by its name and, if it is the user's, its module's source."""
    if not name or name.startswith("prm."):
        return name
    module = inspect.getmodule(settings.import_function(name))
    source_path = getattr(module, "__file__", None)
    return f"{name}@{files.hash_file(source_path)[:16]}" if source_path else name
