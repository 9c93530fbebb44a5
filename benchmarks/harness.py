"""Runs each side of a comparison in a fresh process, with an empty compilation cache."""

import concurrent.futures
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any
from unittest import mock

from prm.__main__ import HUGE_PAGES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def time_call(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def run_in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def time_in_new_process(
    work: Callable[..., Any], *arguments: Any, tuned: bool = True
) -> tuple[Any, float]:
    """The result, and the seconds of the whole process.

    A tuned process has huge pages, as the `prm` command does. So do peers at their best.
    """
    with tempfile.TemporaryDirectory() as cache:
        settings = {"JAX_COMPILATION_CACHE_DIR": cache} | (HUGE_PAGES if tuned else {})
        with mock.patch.dict(os.environ, settings):
            return time_call(run_in_new_process, work, *arguments)


def list_peer_settings(options: Namespace) -> list[bool]:
    """True for a peer's best settings, and False for its defaults."""
    return [True] if options.skip_defaults else [True, False]


def subsample_evenly(items: list[Any], about: int) -> list[Any]:
    """An even share. Peers' defaults are so slow that only their rate is measured, on this."""
    return items[:: max(1, len(items) // about)]


def time_command(*arguments: Any) -> tuple[float, float]:
    """The seconds and the peak GiB of a `prm` command."""
    start = time.perf_counter()
    line = [sys.executable, "-m", "prm", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(log.read())
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def configure_torch() -> tuple[str, Any]:
    """The device and the precision that prm would choose on this machine."""
    import torch

    return ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def print_row(name: str, **figures: float) -> None:
    cells = ", ".join(
        f"{key.replace('_', ' ')} {value:,.{2 * (value < 100)}f}" for key, value in figures.items()
    )
    print(f"  {name:34} {cells}", flush=True)
