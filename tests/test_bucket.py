"""gs:// paths, through the real clients. Each runs in a process that knows only the stand-in."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from fake_bucket import URL, Bucket
from support import (
    get_output,
    make_solutions,
    read_jsonl,
    read_logged_metric,
    start_process,
    wait_for_exit,
    write_jsonl,
)

from prm.models import store
from prm.training.loop import train
from prm.training.recipe import Recipe


@pytest.fixture
def bucket():
    bucket = Bucket()
    yield bucket
    bucket.server.shutdown()
    assert not bucket.refused


@pytest.fixture
def start(bucket, tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": f"{URL}/run/compilation_cache"}
    return lambda *arguments: start_process(*arguments, env=bucket.environment(tmp_path) | cache)


@pytest.fixture
def python(bucket, tmp_path):
    def run(code):
        line = [sys.executable, "-c", f"from prm import files\n{code}"]
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(line, env=bucket.environment(tmp_path), **options)

    return run


def upload(bucket, directory, prefix):
    for path in directory.rglob("*"):
        if path.is_file():
            bucket.put(f"{prefix}{path.relative_to(directory)}", path.read_bytes())


def download(bucket, prefix, directory):
    for name, content in bucket.under(prefix).items():
        if name and not name.endswith("/"):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
    return directory


def test_training_survives_a_signal_and_a_kill_in_mid_save(
    bucket, start, tiny_model, one_device, tmp_path
):
    rows, settings = make_solutions(16), {"epochs": 3, "batch_size": 8, "checkpoint_steps": 2}
    bucket.put("data.jsonl", write_jsonl(tmp_path / "data.jsonl", rows).read_bytes())
    arguments = ["train", "prm", f"{URL}/data.jsonl", "--model", tiny_model, "-o", f"{URL}/run"]
    arguments += [f"--config.{key}={value}" for key, value in settings.items()]

    def interrupted(number, prefix, status):
        def accepts(name):
            if not name.startswith(prefix):
                return True
            running.send_signal(number)
            return number != signal.SIGKILL

        bucket.accepts = accepts
        running = start(*arguments)
        messages = wait_for_exit(running, status)
        bucket.accepts = lambda name: True
        return messages

    assert "saved step 3" in interrupted(signal.SIGTERM, "run/checkpoints/2/position", 75)
    assert not bucket.under("run/checkpoints/2/")
    messages = interrupted(signal.SIGKILL, "run/checkpoints/4/state/commit", -signal.SIGKILL)
    assert "resuming at step 3" in messages and bucket.under("run/checkpoints/4/")
    assert "resuming at step 3" in wait_for_exit(start(*arguments))
    assert not bucket.under("run/checkpoints/")
    assert any(name.startswith("run/compilation_cache/") for name in bucket.downloaded)

    directories = download(bucket, "run/", tmp_path / "broken"), tmp_path / "unbroken"
    train("prm", rows, tiny_model, directories[1], Recipe(**settings), one_device)
    broken, unbroken = (
        store.load_model(directory, mesh=one_device).params for directory in directories
    )
    for name, array in unbroken.items():
        np.testing.assert_allclose(broken[name], array, atol=1e-6)
    assert read_logged_metric(directories[0], "train/loss") == pytest.approx(
        read_logged_metric(directories[1], "train/loss")
    )


def test_scores_in_a_bucket_equal_scores_on_disk(bucket, start, tiny_prm, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", make_solutions(8))
    bucket.put("data.jsonl", data.read_bytes())
    upload(bucket, tiny_prm, "model/")
    wait_for_exit(
        start("score", f"{URL}/model", f"{URL}/data.jsonl", "-o", f"{URL}/out/scored.jsonl")
    )
    get_output("score", tiny_prm, data, "-o", tmp_path / "local.jsonl")
    remote = read_jsonl(download(bucket, "out/", tmp_path) / "scored.jsonl")
    expected = [row["prm_score"] for row in read_jsonl(tmp_path / "local.jsonl")]
    assert [row["prm_score"] for row in remote] == pytest.approx(expected, abs=1e-4)


def test_a_second_run_in_a_bucket_repeats_no_work(bucket, start, tiny_model, tmp_path):
    problems = [{"problem": f"Problem {n}", "ground_truth_answer": "2"} for n in range(4)]
    bucket.put("problems.jsonl", write_jsonl(tmp_path / "problems.jsonl", problems).read_bytes())
    upload(bucket, tiny_model, "base/")
    settings = {
        **dict.fromkeys(("model", "generator"), f"{URL}/base"),
        "data": f"{URL}/problems.jsonl",
        "grader": "builtins:bool",  # A random model marks no answer: take its last step.
        "samples": 16,
        "shard_problems": 2,
        "sampling.max_tokens": 48,
        "train.batch_size": 4,
        "train.max_steps": 2,
    }
    arguments = ["run", "--config", "orm", "--workdir", f"{URL}/run"]
    arguments += [f"--config.{key}={value}" for key, value in settings.items()]
    wait_for_exit(start(*arguments))
    first = bucket.under("run/")
    assert json.loads(first["results.json"])["training"]["steps"] == 2
    assert [first[f"stages/samples/0000{n}.jsonl"].count(b"\n") for n in (0, 1)] == [32, 32]
    bucket.uploaded.clear()
    wait_for_exit(start(*arguments))
    assert bucket.uploaded == ["run/results.json"] and bucket.under("run/") == first


def test_a_host_sees_what_another_wrote_after_it_listed_the_folder(bucket, python):
    bucket.put("run/launch/worker.log", b"")
    other_host = f"from prm import files; files.write_json('{URL}/run/model.json', 7)"
    result = python(
        "import subprocess, sys\n"
        f"files.epath.Path('{URL}/cache').exists()\n"  # As JAX does, before any path of ours.
        f"assert files.is_empty('{URL}/run')\n"
        f"subprocess.run([sys.executable, '-c', {other_host!r}], check=True)\n"
        f"print(files.read_json('{URL}/run/model.json'), files.is_empty('{URL}/run'))"
    )
    assert result.stdout == "7 False\n", result.stderr


def test_a_failed_write_leaves_the_old_object(bucket, python):
    bucket.put("out", b"old")
    result = python(f"with files.open_atomically('{URL}/out') as f: f.write(bytes(2**23)); 1 / 0")
    assert "ZeroDivisionError" in result.stderr and bucket.objects == {"out": b"old"}


def test_the_stand_in_refuses_a_rename(bucket, python):
    bucket.put("old", b"content")
    assert python(f"files.make_path('{URL}/old').rename('{URL}/new')").returncode
    assert bucket.refused and bucket.objects == {"old": b"content"}
    bucket.refused.clear()


def test_a_missing_client_is_named(python):
    result = python(f"import sys; sys.modules['gcsfs'] = None; files.read_json('{URL}/a')")
    assert "UserError: gs://bucket/a: buckets need the gcs extra" in result.stderr
