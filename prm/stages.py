"""Resumable work: a directory of shards, each of which is written atomically and computed once."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
from etils import epath

from prm import files, hosts
from prm.data.jsonl import Record, read_rows, write_rows
from prm.errors import UserError
from prm.progress import make_progress_bar

_CACHE_KEY_FILE = "stage.json"
_CACHE_KEY_VERSION = 1


class Stage(NamedTuple):
    shard_paths: list[epath.Path]
    fingerprint: str  # Of the cache key; it stands for this stage in the keys of later ones.

    def read_rows(self) -> Iterator[Record]:
        for path in self.shard_paths:
            yield from read_rows(path)


def is_local_shard(shard_index: int) -> bool:
    return shard_index % jax.process_count() == jax.process_index()


def _check_cache_key(output_directory: epath.Path, cache_key: Mapping[str, object]) -> None:
    """Refuses a directory with another cache key. A directory with none takes this one."""
    path = output_directory / _CACHE_KEY_FILE
    if not path.exists():
        if hosts.is_primary_process():
            files.write_json(path, {"version": _CACHE_KEY_VERSION, "cache_key": cache_key})
        return
    stored_key = files.read_json(path)["cache_key"]
    for name, value in json.loads(json.dumps(cache_key)).items():
        if stored_key.get(name) != value:
            raise UserError(
                f"{name}={value!r:.60} differs from {stored_key.get(name)!r:.60} in {path};"
                " use another output directory"
            )


def run_stage(
    output_directory: epath.Path,
    cache_key: Mapping[str, object],
    shard_count: int,
    compute_shard: Callable[[int], Iterable[Record]],
) -> Stage:
    """Computes the missing shards. Every process calls this, and computes its local shards.

    `cache_key` holds all that a shard's contents depend on, so `shard_count` may grow. After
    SIGTERM, all processes finish their current shard and raise `PreemptedError`.
    """
    paths = [output_directory / f"{index:05}.jsonl" for index in range(shard_count)]
    with hosts.lock_directory(output_directory), hosts.handle_sigterm():
        _check_cache_key(output_directory, cache_key)
        round_starts = range(0, shard_count, jax.process_count())
        for round_start in make_progress_bar(output_directory.name, round_starts, unit="shard"):
            index = round_start + jax.process_index()
            if index < shard_count and not paths[index].exists():
                write_rows(compute_shard(index), paths[index])
            hosts.sync_processes()
    return Stage(paths, files.hash_json(cache_key))
