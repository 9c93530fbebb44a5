"""Runs independent jobs side by side, each on one core or device."""

import concurrent.futures
import os
import queue
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from prm import hosts
from prm.models import sharding
from prm.progress import make_progress_bar


def run_jobs(
    label: str, jobs: Sequence[Callable[[Mesh], Any]], mesh: Mesh, side_by_side: bool
) -> list[Any]:
    """Gives each job a mesh. Large models, and all models on a pod, take turns on the whole one."""
    if not side_by_side or jax.process_count() > 1:
        return [job(mesh) for job in make_progress_bar(label, jobs, unit="model")]
    devices = list(mesh.devices.flat)
    if sharding.get_platform(mesh) == "cpu":
        # Beyond a few threads, Python's lock is the limit. One device lets them share compilations.
        devices = devices[:1] * min(os.process_cpu_count() or 1, 6)
    idle: queue.SimpleQueue[Mesh] = queue.SimpleQueue()
    for device in devices:
        idle.put(sharding.make_mesh([device]))

    def run(job: Callable[[Mesh], Any]) -> Any:
        own = idle.get()
        try:
            return job(own)
        finally:
            idle.put(own)

    with concurrent.futures.ThreadPoolExecutor(len(devices)) as threads:
        futures = [threads.submit(run, job) for job in jobs]
        try:
            done = concurrent.futures.as_completed(futures)
            for future in make_progress_bar(label, done, total=len(jobs), unit="model"):
                future.result()
        except BaseException:
            with hosts.request_stop():
                threads.shutdown(cancel_futures=True)
            raise
    return [future.result() for future in futures]
