"""Starts a job on a queued resource, replaces lost slices, and stops it."""

import dataclasses
import re
import secrets
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from prm.errors import UserError
from prm.launch import resource
from prm.launch.bundle import collect_bundle_files, fingerprint_bundle, make_archive
from prm.launch.gcloud import GcloudError, upload_bytes
from prm.launch.job import Job
from prm.launch.resource import Attempt
from prm.launch.status import LIVE, Status, find_attempt, list_files, observe_attempt
from prm.progress import log_message

Capacity = Literal["on-demand", "spot", "reserved"]
WORKER_TIMEOUT_SECONDS = 1200.0  # For workers to send a first log, or to end after one has failed.
SAVE_SECONDS = 300.0
OFFLINE_POLLS = 30


def launch(
    job: Job,
    zone: str,
    project: str,
    *,
    capacity: Capacity = "on-demand",
    service_account: str | None = None,
    hf_secret: str | None = None,
    create_flags: Sequence[str] = (),
    keep: bool = False,
    dry_run: bool = False,
) -> Attempt:
    """Queues the job, which then needs nothing from this machine; or finds it already there."""
    if job.hardware.runtime is None:
        raise UserError(f"{job.hardware.name} is not offered as a queued resource; use --jobset")
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", zone):
        raise UserError(f"--zone {zone!r} is not a zone, such as us-east5-a")
    flags = [] if capacity == "on-demand" else [f"--{capacity}"]
    flags += [f"--service-account={service_account}"] if service_account else []
    files = collect_bundle_files(job.config_file)
    attempt = Attempt(
        id=secrets.token_hex(4),
        number=1,
        workdir=job.workdir,
        command=job.command,
        code=fingerprint_bundle(files),
        tpu=job.hardware.name,
        zone=zone,
        project=project,
        create_flags=[*flags, *create_flags],
        keep=keep,
        hf_secret=hf_secret or "",
    )
    if last := resource.read_last_attempt(job.workdir, dry_run):
        if observe_attempt(last).phase in LIVE:
            return _attach_to_attempt(last, attempt)
        resource.release_resource(last)
    if not dry_run:
        resource.describe_resource(
            attempt
        )  # A wrong project or zone must fail before it is recorded.
    upload_bytes(f"{attempt.directory}/code.tar.gz", make_archive(files), dry_run)
    resource.create_resource(attempt, dry_run)
    if dry_run:
        _print_remaining_commands(attempt, files["prm/launch/setup.sh"].decode())
    return attempt


def watch_job(attempt: Attempt, retries: int = 10) -> Status:
    """Follows a job to its end, and replaces a lost slice up to `retries` times."""
    while True:
        status = _poll_attempt(attempt)
        if status.phase == "stopped":
            _call_with_retries(_wait_for_checkpoint, attempt)
        usable = status.phase in ("done", "failed") and status.slice_state == "ACTIVE"
        if not (attempt.keep and usable):
            _call_with_retries(resource.release_resource, attempt)
            status = dataclasses.replace(status, slice_state="GONE")
        if status.phase != "lost" or retries <= 0:
            return status
        last = _call_with_retries(find_attempt, attempt.workdir)
        if last.id != attempt.id or "stop" in _call_with_retries(list_files, attempt):
            return dataclasses.replace(status, phase="stopped", detail="by another command")
        retries -= 1
        log_message(f"{status}; asking for another, with {retries} retries left")
        if last.number > attempt.number:  # Another watcher has already asked.
            attempt = last
        else:
            attempt = dataclasses.replace(attempt, number=attempt.number + 1)
            resource.create_resource(attempt)


def stop(workdir: str, save: bool = True) -> Status:
    """Ends the job launched in `workdir` and releases its slice. Launching again resumes it."""
    attempt = find_attempt(workdir)
    if observe_attempt(attempt).phase not in ("done", "failed"):
        upload_bytes(f"{attempt.directory}/stop", b"stop\n")
    if save:
        _wait_for_checkpoint(attempt)
    resource.release_resource(attempt)
    return observe_attempt(attempt)


def _wait_for_checkpoint(attempt: Attempt) -> None:
    deadline = time.monotonic() + SAVE_SECONDS
    while time.monotonic() < deadline:
        status = observe_attempt(attempt)
        if status.slice_state != "ACTIVE" or len(status.exits) >= attempt.hosts:
            return
        time.sleep(resource.POLL_SECONDS / 4)


def _call_with_retries[T](call: Callable[[Any], T], argument: Any) -> T:
    """A laptop that wakes has no network at first."""
    for _ in range(OFFLINE_POLLS):
        try:
            return call(argument)
        except GcloudError as error:
            log_message(f"trying again: {(failure := error)}")
            time.sleep(resource.POLL_SECONDS)
    raise GcloudError(f"{failure} (the job goes on; launch again to watch it)")


def _poll_attempt(attempt: Attempt) -> Status:
    """Polls until this attempt is over."""
    last, since = None, time.monotonic()
    while (status := _call_with_retries(observe_attempt, attempt)).phase in LIVE:
        if (status.phase, status.slice_state) != last:
            last, since = (status.phase, status.slice_state), time.monotonic()
            log_message(str(status))
        elif time.monotonic() - since > WORKER_TIMEOUT_SECONDS:
            if status.phase == "starting":
                detail = "no worker reported: can its service account write to the bucket?"
                return dataclasses.replace(status, phase="failed", detail=detail)
            if status.phase == "ending":
                return dataclasses.replace(status, phase="lost", detail="a worker vanished")
        time.sleep(resource.POLL_SECONDS)
    return status


def _attach_to_attempt(live: Attempt, wanted: Attempt) -> Attempt:
    if dataclasses.replace(wanted, id=live.id, number=live.number, code=live.code) != live:
        raise UserError(
            f"{live.workdir} is in use by a job with other settings, on {live.name}: "
            "end it with `prm stop`, or choose another --workdir"
        )
    log_message(f"{live.name} already has this job")
    if live.code != wanted.code:
        log_message(
            "It keeps the code and config file that it started with; `prm stop` it to change them"
        )
    return live


def _print_remaining_commands(attempt: Attempt, setup: str) -> None:
    print("# Repeated while the job is watched:")
    resource.describe_resource(attempt, dry_run=True)
    list_files(attempt, dry_run=True)
    print("# Before a lost slice is replaced" + (":" if attempt.keep else ", and at the end:"))
    resource.delete_resource(attempt, dry_run=True)
    look = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", attempt.name, f"--zone={attempt.zone}"]
    look += [f"--project={attempt.project}", "--worker=all", "--command=sudo tail /opt/prm/log"]
    print(
        f"# The start-up script reaches all workers. To look inside them:\n#   {shlex.join(look)}"
    )
    scripts = {"startup.sh": resource.render_startup_script(attempt), "prm/launch/setup.sh": setup}
    for name, script in scripts.items():
        print(f"\n# Each of the {attempt.hosts} workers runs {name}:")
        print("\n".join(f"#   {line}" for line in script.splitlines()))
