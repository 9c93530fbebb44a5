"""Whole commands that have no peer: start-up, growth with size, and the largest jobs."""

import contextlib
import itertools
import os
import random
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.harness import MODEL, print_row, run_in_new_process, time_call, time_command
from prm.data.formats import read_problems
from prm.data.jsonl import Record, read_rows, write_rows


def make_scored_pool(data: Path, problems: int, size: int) -> Iterator[Record]:
    """Rows shaped like OpenAI's scored samples, with MATH's text and random scores."""
    rng, rows = random.Random(0), read_problems(data / "math/math500_test.jsonl")
    answers = [p["answer"] for p in read_problems(data / "math/math_train_12000.jsonl.gz")]
    for problem in rows[:problems]:
        steps = [*problem["solution"].split(". ")[:11], "Done."]
        choices = [problem["answer"], *rng.sample(answers, 199)]
        for answer in rng.choices(choices, [1 / k for k in range(1, 201)], k=size):
            negative = [rng.random() / 4 for _ in steps]
            yield {key: problem[key] for key in ("unique_id", "problem", "subject", "level")} | {
                "ground_truth_answer": problem["answer"],
                "steps": steps,
                "answer": answer,
                "is_correct": answer == problem["answer"],
                "rating_probs": [{"-1": p, "0": p / 3, "1": 1 - 4 * p / 3} for p in negative],
                "prm_score": rng.random(),
                "orm_score": rng.random(),
            }


def benchmark_large_pool(options: Namespace, scratch: Path) -> None:
    write_rows(
        make_scored_pool(options.data, round(500 * options.scale), 1860), path := scratch / "pool"
    )
    for line in (["eval", path], ["select", path, "-n", 100]):
        seconds, gib = time_command(*line)
        print_row(line[0], file_GB=path.stat().st_size / 1e9, seconds=seconds, GiB=gib)


def benchmark_full_figure(options: Namespace, scratch: Path) -> None:
    seconds, gib = time_command("run", "--config", "figure4:full", "--workdir", scratch)
    print_row("figure4:full", minutes=seconds / 60, GiB=gib)


def _time_from_python(lines: list[list[str]]) -> list[float]:
    """Each command's work, in a process that has its imports and the shell's compilation cache."""
    import prm.experiments.figure4  # noqa: F401
    from prm.cli.main import main

    def run(line: list[str]) -> float:
        with (
            open(os.devnull, "w") as nowhere,
            contextlib.redirect_stdout(nowhere),
            contextlib.redirect_stderr(nowhere),
        ):
            status, seconds = time_call(main, [word.replace("NEW", "python") for word in line])
        assert status == 0, line
        return seconds

    return [run(line) for line in lines]


_FIXED = {
    "run figure4:smoke": "run --config figure4:smoke --workdir NEW-run",
    "efficiency": "efficiency paper",
    "plan": "plan --config prm800k_7b --tpu v5p-32",
    "launch --dry-run": "launch --config prm800k_7b --tpu v5p-32 --zone us-east5-a"
    " --project my-project --workdir gs://my-bucket/run --dry-run",
    "export, tiny": "export NEW-run/models/teacher -o NEW-tiny",
    "export, 135M": f"export {MODEL} -o NEW-135M",
}
# N stands for the number of problems. Commands that run a model use the embedded world's, so that
# their own overheads show.
_SIZED = {
    "sample": "sample NEW-run/models/generator problems_N -n 256 --max-tokens 20 -o world_N",
    "score": "score NEW-run/models/teacher world_N",
    "label, teacher": "label world_N --by teacher --model NEW-run/models/teacher -o rated_N",
    "label, rollouts": "label world_N --by rollouts --model NEW-run/models/generator"
    " --max-tokens 20 --search binary -k 2",
    "train": "train prm rated_N --model NEW-run/models/base -o NEW_N"
    " --config.batch_size=64 --config.epochs=1",
    "grade": "grade math_N",
    "select": "select math_N -n 10",
    "eval": "eval math_N",
    "processbench": "processbench errors_N",
    "auc": "auc errors_N",
    "data stats": "data stats errors_N",
    "data convert": "data convert math_N",
    "show": "show math_N",
}


def _write_inputs(data: Path, count: int) -> None:
    write_rows(make_scored_pool(data, count, 256), f"math_{count}")
    rng, rows = random.Random(0), read_rows(f"math_{count}")
    write_rows(
        (
            {key: sample[key] for key in ("problem", "steps", "rating_probs")}
            | {"label": rng.randrange(-1, len(sample["steps"]))}
            for sample in rows
        ),
        f"errors_{count}",
    )
    problems = itertools.cycle(read_rows("NEW-run/problems/teacher.jsonl"))
    write_rows((next(problems) | {"unique_id": i} for i in range(count)), f"problems_{count}")


def benchmark_every_command(options: Namespace, scratch: Path) -> None:
    """From the shell, the time includes start-up and whatever compilation is not yet cached."""
    data, counts = options.data.resolve(), [round(n * options.scale) or 1 for n in (2, 50, 500)]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(scratch / "cache")}
    with contextlib.chdir(scratch), mock.patch.dict(os.environ, cache):
        print_row("--help", seconds=min(time_command("--help")[0] for _ in range(3)))
        lines = {name: line.split() for name, line in _FIXED.items()}
        shell = {name: time_command(*line) for name, line in lines.items()}
        for count in counts:
            _write_inputs(data, count)
        for (name, line), count in itertools.product(_SIZED.items(), counts):
            name = f"{name}, {256 * count:,} rows"
            lines[name] = line.replace("_N", f"_{count}").split()
            shell[name] = time_command(*lines[name])
        python = run_in_new_process(_time_from_python, list(lines.values()))
    for (name, (seconds, gib)), inside in zip(shell.items(), python, strict=True):
        print_row(name, shell_s=seconds, python_s=inside, GiB=gib)
