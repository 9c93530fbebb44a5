import argparse
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import commands, grading, sampling, scoring, training, utilisation

CASES = {
    "commands": commands.benchmark_every_command,
    "large": commands.benchmark_large_pool,
    "grade": grading.benchmark_grading,
    "score": scoring.benchmark_scoring,
    "sample": sampling.benchmark_sampling,
    "phase1": training.benchmark_phase1,
    "phase2": training.benchmark_phase2,
    "utilisation": utilisation.benchmark_utilisation,
    "figure4": commands.benchmark_full_figure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; default: all")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the real data")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each subset's size")
    parser.add_argument(
        "--skip-defaults", action="store_true", help="time only peers' best settings"
    )
    parser.add_argument("--samples", type=int, default=64, help="per problem, in `sample`")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case is called {min(unknown)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in options.cases or CASES:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            CASES[name](options, Path(scratch))
