"""Small models, data and commands that several tests use."""

import contextlib
import functools
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from prm.cli.main import main
from prm.data.records import make_ratings
from prm.data.tokenizer import TextFormat, Tokenizer
from prm.models.model import Model, ModelMetadata, init_missing_params
from prm.models.shape import ModelConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRM = [sys.executable, "-m", "prm"]


def find_real_data(name):
    path = Path(__file__).parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not at hand")
    return path


def require_hub_model(name):
    from prm.errors import UserError
    from prm.models import store

    try:
        store.load_spec(name)
    except UserError as error:
        pytest.skip(str(error))
    return name


@functools.cache
def train_byte_pair_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=288,
        special_tokens=["<s>", "</s>", "<extra_0>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        ["fine.\n\n", "oops \n\n", "Problem 1$\n\n", "So 2\n\n\n"] * 9, trainer
    )
    return backend.to_str().encode()


def make_random_model(mesh, classes=0, seed=0, **layout):
    shape = ModelConfig(288, 32, 2, 4, 2, 8, 64, context=8192, classes=classes)
    text_format = TextFormat(**{"end_ids": (1,)} | layout)
    objective = {0: "lm", 2: "orm", 3: "prm"}[classes]
    spec = ModelMetadata(
        shape, Tokenizer({"tokenizer.json": train_byte_pair_tokenizer()}), text_format, objective
    )
    params = init_missing_params(shape, mesh, seed, {})
    return Model(spec, {k: v * 100 if k == "head" else v for k, v in params.items()}, mesh)


def make_solutions(count, seed=0, problems=5, name="Problem"):
    """Solutions with shared prefixes, in which a step that says "oops" is wrong."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        steps = rng.choice(
            ["fine.", "So 2", "oops"], rng.integers(1, 5), p=[0.5, 0.3, 0.2]
        ).tolist()
        error = steps.index("oops") if "oops" in steps else None
        rows.append({
            "problem": f"{name} {rng.integers(problems)}",
            "steps": steps,
            "ratings": make_ratings(error, len(steps)),
            "ground_truth_answer": "2",
            "answer": "2" if error is None else "3",
            "is_correct": error is None,
        })  # fmt: skip
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def snapshot_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def run_command(*arguments):
    """Runs `prm` in this process. Returns its status, output and messages."""
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.buffer.getvalue().decode(), err.getvalue()


def get_output(*arguments):
    status, out, err = run_command(*arguments)
    assert status == 0, err
    return out


def get_report(*arguments):
    return json.loads(get_output(*arguments, "--json"))


def assert_usage_error(*arguments):
    status, _, err = run_command(*arguments)
    assert status == 2 and "Traceback" not in err, err
    return err.splitlines()[-1]


def start_process(*arguments, **options):
    line = [*PRM, *map(str, arguments)]
    return subprocess.Popen(
        line, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
    )


def wait_for_exit(running, status=0, timeout=300):
    try:
        _, err = running.communicate(timeout=timeout)
    finally:
        running.kill()
    assert status is None or running.returncode == status, err[-3000:]
    return err


def wait_for_path(path, running):
    """Returns as soon as a path exists."""
    while not path.exists():
        with contextlib.suppress(subprocess.TimeoutExpired):
            running.wait(0.02)
            assert path.exists(), running.stderr.read()[-3000:]


def read_logged_metric(directory, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    return {event.step: event.value for event in events.Scalars(tag)}
