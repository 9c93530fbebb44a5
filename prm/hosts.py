"""Agreement between the processes of one job. With one process, all of it is trivial."""

import contextlib
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from prm import files
from prm.errors import EXIT_RETRY, EXIT_USER_ERROR, PreemptedError, UserError, describe_os_error
from prm.progress import log_message

_LOST_PEER = "[Gg]loo|[Cc]oordination service|UNAVAILABLE|DEADLINE_EXCEEDED"
stop_requested = threading.Event()
_last_agreement = time.monotonic()


@contextlib.contextmanager
def join_cluster(
    coordinator: str | None, count: int | None, index: int | None, deadline: float
) -> Iterator[None]:
    """Joins the job's other hosts. With no coordinator, JAX asks the pod who they are."""
    if coordinator and not (count and index is not None and 0 <= index < count):
        raise UserError("--coordinator needs --hosts N, and a --host-index from 0 to N - 1")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate" if coordinator else None,
        coordinator_bind_address=coordinator,
        initialization_timeout=int(min(max(deadline, 300), 1800)),  # Installs end unevenly.
        heartbeat_timeout_seconds=int(min(deadline, 100)),
    )
    reduce_flags()
    if jax.process_count() > 1:
        threading.Thread(target=_watch_barrier_timeout, args=(deadline,), daemon=True).start()
    try:
        yield
    except PreemptedError:
        raise  # Every host is leaving together.
    except Exception as error:
        # An orderly exit would wait for hosts that are gone, or are waiting for this one.
        mistake = isinstance(error, UserError | FileNotFoundError)
        lost_peer = not mistake and re.search(_LOST_PEER, str(error))
        cause = describe_os_error(error) if isinstance(error, OSError) else error
        log_message(f"prm: {cause}" if mistake or lost_peer else traceback.format_exc())
        os._exit(EXIT_RETRY if lost_peer else EXIT_USER_ERROR if mistake else 1)


def _watch_barrier_timeout(deadline: float) -> None:
    # A host that waits for a stalled peer is inside a collective, which nothing interrupts.
    while time.monotonic() - _last_agreement < deadline:
        time.sleep(1)
    log_message(
        f"prm: multi-host barrier timed out: --deadline={deadline:.0f} s; run again to resume"
    )
    os._exit(EXIT_RETRY)


def is_primary_process() -> bool:
    """Whether this is the host that writes shared files."""
    return jax.process_index() == 0


def lock_directory(directory: files.PathLike) -> contextlib.AbstractContextManager[None]:
    """Locks a job's output directory. Process 0 holds the lock for all of its processes."""
    return files.lock_directory(directory) if is_primary_process() else contextlib.nullcontext()


def reduce_flags(*flags: bool) -> list[bool]:
    """All-gathers `flags` and returns their element-wise OR across processes."""
    global _last_agreement
    if jax.process_count() == 1:
        return list(flags)
    everyone = multihost_utils.process_allgather(np.array([*flags, False]))
    _last_agreement = time.monotonic()
    return everyone.any(axis=0).tolist()[:-1]


def sync_processes() -> None:
    """Waits for every host, and stops them all if one was signalled."""
    if reduce_flags(stop_requested.is_set())[0]:
        raise PreemptedError("stopped by a signal")


@contextlib.contextmanager
def handle_sigterm() -> Iterator[None]:
    """Turns SIGTERM into a request that long work answers by saving and stopping."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if previous == signal.SIG_DFL:
            stop_requested.clear()


@contextlib.contextmanager
def request_stop() -> Iterator[None]:
    """Asks other threads to save and stop, for as long as the block waits for them."""
    stop_requested.set()
    try:
        yield
    finally:
        stop_requested.clear()
