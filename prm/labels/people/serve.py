"""Serves the labelling page until every sample has been rated."""

import contextlib
import fcntl
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Iterator, Sequence

from flask import Flask
from waitress import create_server, wasyncore

from prm import files
from prm.data.jsonl import Record
from prm.errors import UserError
from prm.labels.people import reports, tasks
from prm.labels.people.app import INSTRUCTIONS, create_app
from prm.labels.people.database import Database, get_local_path
from prm.labels.people.desk import TaskScheduler
from prm.labels.people.moves import LabelStateMachine, Propose
from prm.progress import log_message, make_progress_bar


def label_by_people(
    samples: Sequence[Record],
    database: files.PathLike,
    *,
    labellers: int | Sequence[str] | None = None,
    gold: files.PathLike | None = None,
    instructions: str | None = None,
    overlap: float = 0.0,
    phase: int = 2,
    host: str = "127.0.0.1",
    port: int = 8642,
    propose: Propose | None = None,
    candidates: int = 5,
    screening: int = 30,
    quality_share: float = 0.05,
    lease_minutes: float = 30,
) -> list[Record]:
    """Has people rate the samples, and returns them in order with `ratings` set.

    A second call on the same database resumes, or adds new samples. `labellers` (a count, or
    names) and `gold` default to those of the call before. docs/labelling-page.md has the rest.
    """
    if isinstance(labellers, int):
        labellers = [f"labeller-{number + 1}" for number in range(labellers)]
    for valid, rule in [
        (labellers is None or (labellers and all(labellers)), "labellers: give a count or names"),
        (phase in (1, 2), "phase must be 1 or 2"),
        (0 <= overlap <= 1 and 0 <= quality_share <= 1, "shares must be between 0 and 1"),
        (candidates > 0 and lease_minutes > 0, "candidates and the lease must be above 0"),
        (screening >= 0, "screening must be 0 or more"),
    ]:
        if not valid:
            raise UserError(rule)
    work = tasks.make_work_tasks(samples, phase)
    questions = _read_gold_questions(gold, screening) if gold else {}
    with _open_listener(host, port) as listener, _lock_database(database) as opened:
        rules = LabelStateMachine(candidates, propose and _guard_proposer(propose))
        # In phase 1 a gold question would stand out, since it has no rival candidates.
        desk = TaskScheduler(opened, rules, quality_share if phase == 2 else 0, 60 * lease_minutes)
        with opened.transaction():
            if labellers or not opened.value("SELECT count(*) FROM labellers"):
                opened.invite(labellers or ["labeller-1"])
            opened.offer("work", work, overlap)
            for kind, some in questions.items():
                opened.offer(kind, some)
            desk.release_withdrawn()
        if desk.remaining():
            log_message(f"{desk.remaining()} of {len(work)} tasks to label, saved in {database}")
            app = create_app(
                desk, instructions or INSTRUCTIONS, _print_links(opened, listener, host)
            )
            _serve_app(app, listener, desk)
    log_message(reports.format_agreement(reports.agreement(database)))
    return reports.read_ratings(samples, database, phase)


def _read_gold_questions(path: files.PathLike, screening: int) -> dict[str, dict[str, Record]]:
    gold = list(tasks.read_gold_tasks(path).items())
    if len(gold) <= screening:
        log_message(
            f"{path}: screening takes all {len(gold)} gold questions; quality control gets none"
        )
    return {"screening": dict(gold[:screening]), "quality": dict(gold[screening:])}


def _guard_proposer(propose: Propose) -> Propose:
    """The generator serves one request at a time, and its failure costs nobody a rating."""
    turn = threading.Lock()

    def guarded(problem: Record, steps: list[str], count: int) -> list[str]:
        try:
            with turn:
                return propose(problem, steps, count)
        except Exception as error:
            log_message(f"The generator proposed no steps: {error!r}")
            return []

    return guarded


@contextlib.contextmanager
def _lock_database(path: files.PathLike) -> Iterator[Database]:
    """A second server would withdraw the first one's tasks."""
    with open(f"{get_local_path(path, create=True).resolve()}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{path} is being served by another command") from None
        with contextlib.closing(Database(path, create=True)) as database:
            yield database


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None


def _print_links(database: Database, listener: socket.socket, host: str) -> set[str] | None:
    """Prints the links, and returns the host names that requests may carry."""
    bound, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(bound)
    name = socket.gethostname() if address.is_unspecified else f"[{host}]" if ":" in host else host
    for row in database.run("SELECT * FROM labellers WHERE invited ORDER BY rowid"):
        log_message(f"{row['name']}  http://{name}:{port}/label/{row['token']}")
    if address.is_loopback:
        return {host.lower(), "localhost", "127.0.0.1", "::1"}
    log_message("These links travel unencrypted: use them only on a network that you trust.")
    return None


def _serve_app(app: Flask, listener: socket.socket, desk: TaskScheduler) -> None:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A short wait is no news.
    channels: dict[int, object] = {}
    limits = {"threads": 16, "connection_limit": 500, "max_request_body_size": 2**20}
    server = create_server(app, channels, sockets=[listener], **limits)

    def answer_for(seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            wasyncore.loop(0.1, use_poll=True, map=channels, count=1)

    try:
        total = desk.remaining()
        with make_progress_bar("Labelling", total=total, unit="task") as bar:
            while (left := desk.remaining()) and desk.eligible():
                bar.update(total - left - bar.n)
                answer_for(0.5)
        answer_for(0.5)  # The last move is still owed its answer.
    finally:
        server.task_dispatcher.shutdown()
        wasyncore.close_all(channels)
    if left:
        raise UserError(
            "every labeller has failed screening; invite others by changing `labellers`"
        )
