"""Writes a command's output file, under a lock, and resumably where the work is long."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from etils import epath

from prm import files
from prm.data.jsonl import Record, check_output_name, write_rows
from prm.errors import UserError
from prm.progress import log_message

_TARGET_SHARD_COUNT = 16  # A kill then loses about a sixteenth of a job.


def is_file_output(output_path: str | None) -> bool:
    """Returns False for standard output, a pipe or a device."""
    if output_path in (None, "-"):
        return False
    assert output_path is not None
    return not os.path.exists(output_path) or os.path.isfile(output_path)


def is_same_file(one: str | None, other: str | None) -> bool:
    if not (one and other) or "-" in (one, other):
        return False
    paths = [os.path.expanduser(path) for path in (one, other)]
    return one == other or (all(map(os.path.exists, paths)) and os.path.samefile(*paths))


def _get_work_directory(output_path: str) -> epath.Path:
    path = files.make_path(output_path).resolve()
    return path.parent / f".{path.name}.work"


@contextlib.contextmanager
def lock_output(output_path: str | None) -> Iterator[None]:
    """Refuses a second writer of `output_path`. After success, deletes the saved shards."""
    if output_path is None or not is_file_output(output_path):
        yield
        return
    check_output_name(output_path)
    files.check_writable(output_path)
    work_directory = _get_work_directory(output_path)
    with files.lock_directory(work_directory, name=output_path):
        try:
            yield
        except BaseException:
            if work_directory.exists() and not any(work_directory.glob("*/*.jsonl")):
                work_directory.rmtree(missing_ok=True)
            raise
        if work_directory.exists():
            work_directory.rmtree(missing_ok=True)


def plan_shards(costs: Sequence[int], min_cost: int, max_cost: int) -> list[int]:
    """Groups consecutive items by their `costs`, and returns each shard's item count."""
    target_cost = min(max(sum(costs) // _TARGET_SHARD_COUNT, min_cost), max_cost)
    counts: list[int] = []
    shard_cost = target_cost
    for cost in costs:
        if shard_cost >= target_cost:
            counts.append(0)
            shard_cost = 0
        counts[-1] += 1
        shard_cost += cost
    return counts


def write_resumably[Item](
    output_path: str,
    items: Iterable[Item],
    shard_sizes: Sequence[int],
    compute_rows: Callable[[list[Item]], Iterable[Record]],
    make_cache_key: Callable[[], Mapping[str, object]],
) -> None:
    """Saves each shard of `compute_rows` beside `output_path`, then joins them. Needs its lock."""
    from prm.stages import run_stage

    if len(shard_sizes) < 2:
        write_rows(compute_rows(list(items)), output_path)
        return
    cache_key = {**make_cache_key(), "shard_sizes": files.hash_json(shard_sizes)}
    stage_directory = _get_work_directory(output_path) / files.hash_json(cache_key)
    if saved_count := len(list(stage_directory.glob("*.jsonl"))):
        log_message(f"Resuming with {saved_count} of {len(shard_sizes)} shards saved")
    iterator = iter(items)
    shards = enumerate(list(itertools.islice(iterator, size)) for size in shard_sizes)

    def compute_shard(shard_index: int) -> Iterable[Record]:
        return compute_rows(next(shard for index, shard in shards if index == shard_index))

    stage = run_stage(stage_directory, cache_key, len(shard_sizes), compute_shard)
    try:
        write_rows(stage.read_rows(), output_path)
    except UserError as error:
        raise UserError(f"{error}. The rows are saved as JSON Lines in {stage_directory}") from None
