"""Input and output of the commands that write records: overwrite checks, shards and resumption."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from prm import files, output
from prm.cli import options
from prm.cli.options import Args
from prm.data.formats import read_samples
from prm.data.jsonl import Record, write_rows
from prm.data.records import count_characters, is_cut_off
from prm.data.sources import fingerprint_source, read_source_rows
from prm.errors import UserError
from prm.progress import log_message

if TYPE_CHECKING:
    from prm.inference.sampling_params import Sampling
    from prm.models.model import Model

# A shard is large enough to fill the device, and small enough to redo after a kill.
_MIN_SHARD_CHARACTERS, _MAX_SHARD_CHARACTERS = 2**15, 2**24
_MIN_SHARD_SAMPLES = 256  # On a CPU. Each accelerator takes 8 times as many.


def check_output(args: Args, *protected_paths: str | None) -> None:
    """Refuses an output that would replace an input whose rows it does not hold."""
    for path in (*protected_paths, args.joined_problems):
        if output.is_same_file(args.output, path):
            raise UserError(f"-o would overwrite {path} and lose its rows; give -o another file")


def open_output(
    args: Args, *protected_paths: str | None
) -> contextlib.AbstractContextManager[None]:
    check_output(args, *protected_paths)
    return output.lock_output(args.output)


def read_input(args: Args, dropped: collections.Counter[str] | None = None) -> Iterator[Record]:
    is_overwritten = output.is_same_file(args.output, args.samples)
    return read_samples(
        args.samples, options.get_read_options(args, is_overwritten), dropped=dropped
    )


def count_rows(
    rows: Iterable[Record], predicate: Callable[[Record], bool], message: str
) -> Iterator[Record]:
    """Passes `rows` on, and then reports how many satisfied `predicate`, if any did."""
    count = total = 0
    for row in rows:
        count += predicate(row)
        total += 1
        yield row
    if count:
        log_message(f"{count} of {total} {message}")


def _describe_model(args: Args, model: Model) -> dict[str, object]:
    from prm.models import store

    return {"model": store.fingerprint_model(args.model), "dtype": str(model.decoder.dtype)}


def map_samples(
    args: Args,
    model: Model,
    compute_rows: Callable[[Iterable[Record]], Iterable[Record]],
    check_sample: Callable[[Record], None],
    settings: Mapping[str, object],
    cost_factor: int = 1,
) -> None:
    """Writes `compute_rows` of the input. A file is checked whole before any model runs on it."""
    if not output.is_file_output(args.samples):  # A stream can be read only once.
        write_rows(compute_rows(read_input(args)), args.output)
        return
    costs = []
    for sample in read_input(args):
        check_sample(sample)
        costs.append(cost_factor * count_characters(sample))
    samples = read_input(args, dropped=collections.Counter())  # They have been reported.
    if not output.is_file_output(args.output):
        write_rows(compute_rows(samples), args.output)
        return

    def make_cache_key() -> dict[str, object]:
        joined = args.joined_problems and fingerprint_source(args.joined_problems)
        reading = [fingerprint_source(args.samples), args.field, args.format, joined]
        return {
            "command": args.command,
            "input": reading,
            **settings,
            **_describe_model(args, model),
        }

    shard_sizes = output.plan_shards(costs, _MIN_SHARD_CHARACTERS, _MAX_SHARD_CHARACTERS)
    output.write_resumably(args.output, samples, shard_sizes, compute_rows, make_cache_key)


def write_samples(args: Args, model: Model, problems: list[Record], sampling: Sampling) -> None:
    from prm.inference.sample import list_prefixes, sample_prefixes
    from prm.models import sharding

    prefixes = list_prefixes(problems, args.n)
    message = f"samples were cut off at --max-tokens {sampling.max_tokens}, or at the context's end"
    if not output.is_file_output(args.output):
        samples = sample_prefixes(model, prefixes, args.n, args.seed, sampling)
        write_rows(count_rows(samples, is_cut_off, message), args.output)
        return

    def make_cache_key() -> dict[str, object]:
        inputs = {"problems": files.hash_json(repr(problems)), "n": args.n, "seed": args.seed}
        return inputs | dataclasses.asdict(sampling) | _describe_model(args, model)

    min_samples = _MIN_SHARD_SAMPLES
    if sharding.get_platform(model.mesh) != "cpu":
        min_samples *= 8 * model.mesh.size
    output.write_resumably(
        args.output,
        prefixes,
        output.plan_shards([args.n] * len(prefixes), min_samples, 16 * min_samples),
        lambda shard: sample_prefixes(model, shard, args.n, args.seed, sampling),
        make_cache_key,
    )
    # Counted in the file, since a resumed job computes only some of its rows.
    collections.deque(count_rows(read_source_rows(os.fspath(args.output)), is_cut_off, message), 0)
