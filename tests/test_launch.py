"""The launcher's whole life, against a stand-in gcloud whose workers run the real scripts."""

import argparse
import json
import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from prm.cli import launch as cli
from prm.errors import UserError
from prm.launch import gcloud, launcher, resource
from prm.launch.job import Job
from prm.launch.launcher import launch, stop, watch_job
from prm.launch.slices import parse_slice
from prm.launch.status import Exit, classify_attempt, get_status, read_logs

WORKDIR = "gs://bucket/run"
FOREVER = "trap 'echo saved; exit 75' TERM; echo training; while :; do sleep 0.1; done"
DONE = {"jobs": ["echo finished", "true"]}
PREEMPTED = {"states": [{"state": "SUSPENDED", "stateInitiator": "SERVICE"}]}
FAKE_GCLOUD = Path(__file__).parent / "launch_support" / "fake_gcloud.py"
PROGRAMS = {
    "gcloud": f'exec {shlex.join([sys.executable, "-IS", str(FAKE_GCLOUD)])} "$@"',
    "systemd-run": 'while [[ $1 != bash ]]; do shift; done; exec "$@"',
    "python3": 'mkdir -p .uv/bin; ln -sf "$CLOUD/bin/uv" .uv/bin',
    "uv": '[[ $FAKE_JOB != no-install ]] && mkdir -p .venv/bin && cp "$CLOUD/bin/job" $_/prm',
    "job": 'printf "%s\\0" "$@" >arguments; eval "$FAKE_JOB"',
}


class Cloud:
    def __init__(self, root):
        self.root = root

    def launch(self, *attempts, workdir=WORKDIR, command=("prm", "run"), **options):
        (self.root / "scenario.json").write_text(json.dumps(attempts))
        job = Job(parse_slice("v4-16"), workdir, list(command), None)
        return launch(job, "us-central2-b", "project", **options)

    def calls(self, verb):
        lines = (self.root / "calls.jsonl").read_text().splitlines()
        return [call for call in map(json.loads, lines) if verb in call]

    def resources(self):
        return list((self.root / "resources").iterdir())

    def groups(self):
        return [pid for path in self.resources() for pid in json.loads(path.read_text())["groups"]]

    def has_logged(self, text):
        logs = [self.root.glob(f"buckets/**/log.*.{worker}") for worker in "01"]
        return all(any(text in path.read_text() for path in paths) for paths in logs)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    for directory in ("bin", "resources"):
        (tmp_path / directory).mkdir()
    for name, script in PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("PRM_POLL_SECONDS", "0.3")
    monkeypatch.setenv("PRM_GRACE_SECONDS", "30")
    monkeypatch.setattr(resource, "POLL_SECONDS", 0.2)
    cloud = Cloud(tmp_path)
    yield cloud
    for path in cloud.resources():
        gcloud.query_gcloud("compute", "tpus", "queued-resources", "delete", path.name)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def prm(*arguments):
    parser = argparse.ArgumentParser()
    cli.add_commands(parser.add_subparsers())
    args = parser.parse_args([*arguments, "--workdir", WORKDIR], argparse.Namespace(overrides={}))
    return args.run(args)


@pytest.fixture
def prm_launch(cloud, monkeypatch):
    job = Job(parse_slice("v4-16"), WORKDIR, ["prm", "run"], None)
    monkeypatch.setattr("prm.launch.job.prepare_job", lambda *_: job)

    def run(attempts, *flags):
        (cloud.root / "scenario.json").write_text(json.dumps(attempts))
        place = ["--tpu=v4-16", "--zone=us-central2-b", "--project=project"]
        return prm("launch", "--config=any", *place, *flags)

    return run


def test_a_job_queues_runs_and_releases_its_slice(cloud, prm_launch, capsys):
    states = [{"state": name} for name in ("WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE")]
    assert prm_launch([DONE | {"states": states}], "--spot") == 0
    assert "queued: waiting for a slice" in capsys.readouterr().err
    assert "--spot" in cloud.calls("create")[0]
    assert not cloud.resources()
    prm("logs")
    assert "finished" in capsys.readouterr().out
    prm("status", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["phase"], report["exits"]) == ("done", {"0": 0, "1": 0})


@pytest.mark.parametrize(("job", "phase"), [("true", "done"), ("no-install", "failed")])
def test_workers_release_the_slice_when_nobody_watches(cloud, job, phase):
    cloud.launch({"jobs": [job, job]})
    until(lambda: not cloud.resources())
    assert {call[0] for call in cloud.calls("delete")} == {"worker"}
    assert get_status(WORKDIR).phase == phase


def test_a_fast_worker_leaves_the_slice_to_a_slow_one(cloud):
    cloud.launch({"jobs": ["sleep 1.5; echo wrote the figure", "true"]})
    until(lambda: not cloud.resources())
    assert "wrote the figure" in read_logs(WORKDIR)


def test_preemptions_with_and_without_notice_end_in_a_resume(cloud):
    attempt = cloud.launch({"jobs": [FOREVER, FOREVER]}, PREEMPTED, DONE)
    until(lambda: cloud.has_logged("training"))
    for worker in cloud.groups():
        os.kill(worker, signal.SIGTERM)
    result = watch_job(attempt)
    assert (result.phase, result.attempt) == ("done", 3)
    assert "saved" in read_logs(WORKDIR, worker=1, attempt=1)
    assert len({call[5] for call in cloud.calls("create")}) == 3
    assert not cloud.resources()


def test_status_1_after_a_host_has_died_is_retried(cloud, monkeypatch):
    monkeypatch.setenv("PRM_GRACE_SECONDS", "1")
    attempt = cloud.launch({"jobs": ["kill -KILL 0", "exit 1"]}, PREEMPTED)
    result = watch_job(attempt, retries=1)
    assert (result.phase, result.attempt) == ("lost", 2)


def test_retries_are_bounded(cloud, prm_launch):
    assert prm_launch([PREEMPTED] * 5, "--retries=2") == 75
    assert len(cloud.calls("create")) == 3
    assert not cloud.resources()


def test_a_crash_is_shown_and_not_retried_even_if_peers_hang(
    cloud, prm_launch, capsys, monkeypatch
):
    monkeypatch.setenv("PRM_GRACE_SECONDS", "3")
    assert prm_launch([{"jobs": [FOREVER, "echo ZeroDivisionError; exit 1"]}, DONE]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert len(cloud.calls("create")) == 1
    assert not cloud.resources()


QUOTA_FAILURE = {"state": "FAILED", "failedData": {"error": {"code": 8, "message": "No quota"}}}


@pytest.mark.parametrize("attempt", [{"create_error": "No quota"}, {"states": [QUOTA_FAILURE]}])
def test_a_quota_error_is_one_line_and_not_retried(cloud, prm_launch, attempt):
    with pytest.raises(UserError, match=r"^.*No quota.*\Z"):
        prm_launch([attempt, DONE])
    assert len(cloud.calls("create")) == 1
    assert not cloud.resources()


def test_stop_lets_the_job_save_and_ends_a_watcher(cloud):
    attempt, results = cloud.launch({"jobs": [FOREVER, FOREVER]}, DONE), []
    watcher = threading.Thread(target=lambda: results.append(watch_job(attempt)))
    watcher.start()
    until(lambda: cloud.has_logged("training"))
    assert stop(WORKDIR).phase == "stopped"
    watcher.join()
    assert results[0].phase == "stopped"
    assert "saved" in read_logs(WORKDIR)
    assert len(cloud.calls("create")) == 1
    assert not cloud.resources()


def test_stop_waits_until_a_slice_can_be_deleted(cloud):
    cloud.launch({"states": [{"state": "PROVISIONING"}] * 5 + [{"state": "ACTIVE"}]})
    assert stop(WORKDIR, save=False).slice_state == "GONE"
    assert len(cloud.calls("delete")) == 1


def test_a_kept_slice_stays_until_stop(cloud):
    assert watch_job(cloud.launch(DONE, keep=True)).slice_state == "ACTIVE"
    assert cloud.resources()
    assert stop(WORKDIR).phase == "done"
    assert not cloud.resources()


def test_a_resource_of_someone_else_is_never_deleted(cloud):
    attempt = cloud.launch(PREEMPTED)
    (path,) = cloud.resources()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"labels": {}}))
    for action in (lambda: stop(WORKDIR), lambda: watch_job(attempt), lambda: cloud.launch(DONE)):
        with pytest.raises(UserError, match="left alone"):
            action()
    assert not cloud.calls("delete")


def test_a_copied_run_folder_does_not_control_the_original(cloud):
    cloud.launch({})
    (cloud.root / "buckets/bucket/copy").symlink_to("run")
    with pytest.raises(UserError, match="no job has been launched"):
        stop("gs://bucket/copy")


def test_launching_again_joins_a_live_job_and_replaces_a_dead_one(cloud):
    first = cloud.launch({"states": [{"state": "ACCEPTED"}] * 2 + PREEMPTED["states"]})
    assert cloud.launch() == first
    with pytest.raises(UserError, match="other settings"):
        cloud.launch(command=["prm", "run", "--config.seed=1"])
    second = cloud.launch({})
    assert [path.name for path in cloud.resources()] == [second.name] != [first.name]


def test_silent_workers_do_not_keep_a_slice(cloud, monkeypatch):
    monkeypatch.setattr(launcher, "WORKER_TIMEOUT_SECONDS", 0)
    result = watch_job(cloud.launch({"jobs": []}))
    assert result.phase == "failed" and "service account" in result.detail
    assert not cloud.resources()


def test_a_watcher_outlasts_a_lost_network(cloud, monkeypatch):
    attempt, observe, outage = cloud.launch(PREEMPTED), launcher.observe_attempt, [1, 2]

    def flaky(attempt):
        if outage:
            raise gcloud.GcloudError(f"no network {outage.pop()}")
        return observe(attempt)

    monkeypatch.setattr(launcher, "observe_attempt", flaky)
    assert watch_job(attempt, retries=0).detail == "the slice was preempted"


def test_values_stay_text_and_the_token_stays_out_of_sight(cloud, monkeypatch, capsys):
    text = "a b'c\"d $(touch x) `touch y` ; $HOME \\ {id} é"
    arguments = ["run", f"--config.note={text}\nEND\n*"]
    workdir = f"gs://bucket/{text}"
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    (cloud.root / "token").write_text("hf_private")
    job = 'printf %s "$HF_TOKEN $JAX_COMPILATION_CACHE_DIR" >environment'
    attempt = cloud.launch(
        {"jobs": [job, job]}, workdir=workdir, command=["prm", *arguments], hf_secret="token"
    )
    assert watch_job(attempt).phase == "done"
    code = cloud.root / "vms" / attempt.name / "1" / "code"
    assert (code / "arguments").read_text().split("\0")[:-1] == arguments
    assert (code / "environment").read_text() == f"hf_private {workdir}/compilation_cache"
    seen = [cloud.root / "calls.jsonl", code.parent / "worker.sh", *cloud.root.glob("buckets/**/*")]
    assert not any(b"hf_private" in path.read_bytes() for path in seen if path.is_file())
    assert "hf_private" not in str(capsys.readouterr())


def test_a_dry_run_prints_the_real_commands_and_needs_no_gcloud(
    cloud, prm_launch, monkeypatch, capsys
):
    monkeypatch.setattr(launcher.secrets, "token_hex", lambda _: "0123abcd")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert prm_launch([], "--dry-run", "--reserved") == 0
        with pytest.raises(UserError, match="gcloud is not on PATH"):
            prm_launch([])
    output = capsys.readouterr().out
    assert "JOB=(prm run)" in output and "jax[tpu]" in output
    printed = {tuple(shlex.split(line, comments=True)[1:]) for line in output.splitlines()}
    prm_launch([PREEMPTED], "--reserved", "--retries=0")
    assert printed - {()} == {tuple(call[1:]) for call in cloud.calls("launcher")}


@pytest.mark.parametrize(
    ("state", "statuses", "phase"),
    [
        ("ACTIVE", [0, 0], "done"),
        ("ACTIVE", [0], "running"),
        ("ACTIVE", [1], "ending"),
        ("ACTIVE", [1, 75], "failed"),  # A crash, which the peer saw as a loss.
        ("ACTIVE", [75, 1], "lost"),  # A stall, after which JAX killed the peer.
        ("ACTIVE", [75, 2], "failed"),
        ("ACTIVE", [134, 75], "lost"),
        ("ACTIVE", [134, 1], "failed"),
        ("ACTIVE", [134, 134], "failed"),
        ("ACTIVE", [137, 75], "failed"),  # Out of memory.
        ("SUSPENDED", [1], "lost"),
        ("SUSPENDED", [0, 0], "done"),
        ("GONE", [134], "lost"),
        ("GONE", [2], "failed"),
        ("GONE", [], "stopped"),  # Deleted by hand.
        ("FAILED", [], "lost"),
    ],
)
def test_the_first_failure_decides(state, statuses, phase):
    exits = [Exit(order, str(order), code) for order, code in enumerate(statuses)]
    assert classify_attempt({"state": state}, exits, hosts=2, started=True)[0] == phase


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--zone=east"], "not a zone"),
        (["--project="], "required"),
        (["--image=x"], "needs --jobset"),
        (["--jobset", "--keep"], "does not go with"),
        (["--jobset", "--reserved"], "--reservation"),
        (["--retries=-1"], "negative"),
    ],
)
def test_mistakes_are_refused_before_any_call(cloud, prm_launch, flags, message):
    with pytest.raises(UserError, match=message):
        prm_launch([], *flags)
    assert not (cloud.root / "calls.jsonl").exists()
