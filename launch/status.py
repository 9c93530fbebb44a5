"""What became of an attempt, from the slice's state and the workers' reports in the bucket."""

import signal
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from prm.errors import EXIT_RETRY, EXIT_USER_ERROR, UserError
from prm.launch.gcloud import query_gcloud
from prm.launch.job import check_workdir
from prm.launch.resource import Attempt, describe_resource, read_last_attempt

ABORTED, TERMINATED = 128 + signal.SIGABRT, 128 + signal.SIGTERM
Phase = Literal["queued", "starting", "running", "ending", "done", "failed", "lost", "stopped"]
LIVE = ("queued", "starting", "running", "ending")
_OVER = {"GONE", "SUSPENDING", "SUSPENDED", "FAILED", "DELETING"}
_BAD_REQUEST = {3, 5, 7, 9}  # RPC codes: invalid, not found, not permitted, precondition.


class Exit(NamedTuple):
    time: int
    worker: str
    status: int


@dataclass(frozen=True)
class Status:
    phase: Phase
    detail: str
    slice: str
    slice_state: str
    attempt: int
    exits: list[Exit]  # The earliest first.

    def __str__(self) -> str:
        return f"{self.phase}: {self.detail} ({self.slice} is {self.slice_state})"


def get_status(workdir: str) -> Status:
    """The state of the job last launched in `workdir`."""
    return observe_attempt(find_attempt(workdir))


def read_logs(workdir: str, worker: int | str | None = None, attempt: int | None = None) -> str:
    """A worker's output; by default that of the first to fail, or else of worker 0."""
    last = find_attempt(workdir)
    number = attempt or last.number
    if worker is None:
        worker = _find_root_cause(read_exits(list_files(last), number)).worker
    text = query_gcloud("storage", "cat", f"{last.directory}/log.{number}.{worker}")
    if not text:
        raise UserError(f"worker {worker} has sent no log in attempt {number}; see `prm status`")
    return text


def find_attempt(workdir: str) -> Attempt:
    attempt = read_last_attempt(check_workdir(workdir))
    if attempt is None:
        raise UserError(f"no job has been launched with --workdir {workdir}")
    return attempt


def list_files(attempt: Attempt, dry_run: bool = False) -> list[str]:
    listing = query_gcloud("storage", "ls", f"{attempt.directory}/", dry_run=dry_run)
    return [url.rpartition("/")[2] for url in listing.splitlines()]


def read_exits(files: list[str], number: int) -> list[Exit]:
    """A worker's report is a file called exit.ATTEMPT.WORKER.STATUS.MILLISECONDS."""
    reports = [name.split(".")[2:] for name in files if name.startswith(f"exit.{number}.")]
    # A worker that reboots after its job has ended reports again, with time 0.
    latest = sorted(Exit(int(time), worker, int(code)) for worker, code, time in reports)
    return sorted({report.worker: report for report in latest}.values())


def observe_attempt(attempt: Attempt) -> Status:
    # In this order, a slice that is gone has written every report that it ever will.
    state = {"state": "GONE"} | describe_resource(attempt)
    files = list_files(attempt)
    exits = read_exits(files, attempt.number)
    started = any(name.startswith(f"log.{attempt.number}.") for name in files)
    phase, detail = classify_attempt(state, exits, attempt.hosts, started)
    if "stop" in files and phase != "done":
        phase, detail = "stopped", "by `prm stop`"
    return Status(phase, detail, attempt.name, state["state"], attempt.number, exits)


def classify_attempt(
    state: dict[str, Any], exits: list[Exit], hosts: int, started: bool
) -> tuple[Phase, str]:
    """Tells a lost slice, which is worth replacing, from a job that would only crash again."""
    cause, over = _find_root_cause(exits), state["state"] in _OVER
    ended = f"worker {cause.worker} ended with status {cause.status}"
    if len(exits) >= hosts:
        if not cause.status:
            return "done", "every worker finished"
        return "lost" if cause.status in (EXIT_RETRY, TERMINATED) else "failed", ended
    if not over:
        if cause.status:
            return "ending", ended
        if state["state"] != "ACTIVE":
            return "queued", "waiting for a slice"
        return ("running", "see `prm logs`") if started else ("starting", "workers are booting")
    if cause.status == EXIT_USER_ERROR:
        return "failed", ended
    if state["state"] == "FAILED":
        error = state.get("failedData", {}).get("error", {})
        message = " ".join(error.get("message", "the request failed").split())
        hopeless = error.get("code") in _BAD_REQUEST or "quota" in message.lower()
        return "failed" if hopeless else "lost", message
    if exits:  # Status 1 means little when another worker died without a word.
        return "lost", f"{hosts - len(exits)} of {hosts} workers vanished"
    initiator = state.get("stateInitiator")
    if initiator == "SERVICE" or (state["state"].startswith("SUSPEND") and initiator != "USER"):
        return "lost", "the slice was preempted"
    if started:
        return "stopped", "the slice was deleted"
    return "failed", "no worker reported: the slice was never made, or cannot write to the bucket"


def _find_root_cause(exits: list[Exit]) -> Exit:
    """The failure that explains the others: the first, unless JAX aborted it for a peer's."""
    failures = [report for report in exits if report.status]
    return min(
        failures,
        key=lambda report: (report.status != EXIT_USER_ERROR, report.status == ABORTED, report),
        default=Exit(0, "0", 0),
    )
