"""Everything beyond the quick path, read by Math-Verify's LaTeX parser in worker processes.

A worker has limits on CPU time and memory, and dies when it passes one. That holds inside C
code and for callers on any thread. Time spent waiting for a worker does not count.
"""

import contextlib
import functools
import gc
import json
import os
import queue
import re
import resource
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

from prm.grading import numbers
from prm.grading.numbers import Signature, Value

WORKERS = min(8, os.cpu_count() or 1)
_CPU_SECONDS = 0.8
_MEMORY_BYTES = 2**30
_idle: queue.LifoQueue[subprocess.Popen[str] | None]


def _forget_workers() -> None:
    global _idle
    _idle = queue.LifoQueue()
    for _ in range(WORKERS):
        _idle.put(None)  # Started when first needed.


_forget_workers()
os.register_at_fork(after_in_child=_forget_workers)  # Or two processes could swap replies.


def _evaluate_node(node: Any, point: int) -> Value:
    name = type(node).__name__
    if node.is_Rational:
        return Fraction(node.p, node.q)
    if node.is_Symbol or name in ("Pi", "Exp1", "ImaginaryUnit"):
        return numbers.evaluate_symbol(
            {"Exp1": "e", "ImaginaryUnit": "i"}.get(name, str(node)), point
        )
    values = [_evaluate_node(argument, point) for argument in node.args]
    if name in ("Add", "Mul"):
        return functools.reduce(
            numbers.add_values if name == "Add" else numbers.multiply_values, values
        )
    exact: dict[str, Any] = {
        "Pow": numbers.compute_power,
        "factorial": numbers.compute_factorial,
        "binomial": numbers.compute_binomial,
        "Abs": abs,
        "UnevaluatedExpr": lambda value: value,
    }
    return exact.get(name, functools.partial(numbers.call_function, name))(*values)


def compute_parsed_signature(latex: str, up_to_scale: bool) -> Signature:
    """Builds a tree and walks it. No text is ever evaluated as code."""
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

    def exact(decimal: re.Match[str]) -> str:
        return rf"{{\frac{{{decimal[1] + decimal[2]}}}{{{10 ** len(decimal[2])}}}}}"

    latex = re.sub(r"(\d*)\.(\d+)", exact, latex)
    latex = re.sub(r"(?<![a-zA-Z\\])([a-ei-z]+) *\(", r"\1*(", latex)  # x(x+1) is not a call.
    settings = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
    tree = latex2sympy(
        latex, convert_degrees=True, normalization_config=None, conversion_config=settings
    )
    return numbers.compute_signature(functools.partial(_evaluate_node, tree), False, up_to_scale)


def _start_worker() -> subprocess.Popen[str]:
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": path.rstrip(os.pathsep)},
    )
    if not worker.stdout.readline():  # type: ignore[union-attr]
        raise RuntimeError("the grader's LaTeX parser did not start; reinstall prm")
    return worker


def compute_signature(latex: str, up_to_scale: bool) -> Signature | None:
    """None if the expression is not understood, or passes a limit."""
    worker: Any = _idle.get()
    reply = ""
    try:
        worker = worker if worker and worker.poll() is None else _start_worker()
        print(json.dumps([latex, up_to_scale]), file=worker.stdin, flush=True)
        reply = worker.stdout.readline()
    finally:
        if worker and not reply:
            worker.kill()
            worker.communicate()
        _idle.put(worker if reply else None)
    return tuple(json.loads(reply or "[]")) or None


def _serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    gc.set_threshold(50_000)  # The parser builds large tables that it keeps.
    compute_parsed_signature(r"\sin(x)^{2}+\frac{\log_{2} 3}{|y|}-\sqrt{2}\pi", False)
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", flush=True)
    for request in sys.stdin:
        found: Signature = ()
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        with contextlib.suppress(Exception), contextlib.redirect_stdout(None):
            found = compute_parsed_signature(*json.loads(request))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    _serve_requests()
