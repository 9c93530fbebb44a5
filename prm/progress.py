"""Messages and progress bars, on standard error."""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _LogLines(tqdm):
    """A log file gets whole lines, with no cursor movement."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            log_message(str(self))


def log_message(message: str) -> None:
    """A closed standard error, as after `| head`, does not end the job."""
    try:
        (tqdm.write if sys.stderr.isatty() else print)(message, file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def make_progress_bar(
    label: str, items: Iterable[Any] | None = None, total: int | None = None, unit: str = "it"
) -> tqdm:
    """A bar with the time left. Quick work shows none, and a log file gets few lines."""
    terminal = sys.stderr.isatty()
    in_sweep = threading.current_thread() is not threading.main_thread()
    return (tqdm if terminal else _LogLines)(
        items,
        desc=label,
        total=total,
        unit=unit,
        leave=False,
        delay=20 if in_sweep else 2,
        mininterval=0.2 if terminal else 15,
        miniters=1,
        smoothing=0.05,
    )
