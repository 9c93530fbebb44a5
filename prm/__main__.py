"""The `prm` command."""

import os
import sys

# XLA maps gigabytes of scratch space at every call, and faults on small pages cost a CPU a sixth
# of its time. glibc reads this switch only as a process starts.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_RUN_MODELS = {"run", "train", "sample", "score", "label"}


def start() -> int:
    runs_a_model = _RUN_MODELS.intersection(sys.argv[1:2])
    if runs_a_model and sys.platform == "linux" and HUGE_PAGES.keys().isdisjoint(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | HUGE_PAGES)
    from prm.cli.main import main

    return main()


if __name__ == "__main__":
    sys.exit(start())
