"""Grading realistic answers, against Math-Verify."""

import concurrent.futures
import functools
import random
import statistics
from argparse import Namespace
from pathlib import Path

from benchmarks.harness import (
    list_peer_settings,
    print_row,
    subsample_evenly,
    time_command,
    time_in_new_process,
)
from prm.data.formats import read_problems, read_samples
from prm.data.jsonl import read_rows, write_rows
from prm.data.records import get_final_answer

Pair = tuple[str, str]


def make_realistic_pairs(data: Path, count: int) -> list[Pair]:
    """Real models' answers, then MATH references with 100 answers each, some repeated."""
    samples = read_samples(sorted((data / "pools").glob("*.jsonl*")))
    pairs = [(s["ground_truth_answer"], answer) for s in samples if (answer := get_final_answer(s))]
    answers = [
        p["answer"] for p in read_problems(data / "math/math_train_12000.jsonl.gz") if p["answer"]
    ]
    rng = random.Random(0)
    while len(pairs) < count:
        reference, *wrong = rng.sample(answers, 40)
        spellings = [reference, reference.replace("\\frac", "\\dfrac").replace(" ", ""), *wrong]
        pairs += [
            (reference, a) for a in rng.choices(spellings, [1 / k for k in range(1, 42)], k=100)
        ]
    return pairs[:count]


@functools.cache
def _parse_answer(answer: str) -> object:
    import math_verify

    return math_verify.parse(f"${answer}$")


def _verify_pair(pair: Pair, cached: bool = True) -> bool:
    import math_verify

    return math_verify.verify(*map(_parse_answer if cached else _parse_answer.__wrapped__, pair))


def _run_math_verify(pairs: list[Pair], best: bool) -> list[bool]:
    if not best:
        return [_verify_pair(pair, cached=False) for pair in pairs]
    distinct = list(dict.fromkeys(pairs))
    with concurrent.futures.ProcessPoolExecutor() as pool:
        verdicts = dict(zip(distinct, pool.map(_verify_pair, distinct, chunksize=200), strict=True))
    return [verdicts[pair] for pair in pairs]


def benchmark_grading(options: Namespace, scratch: Path) -> None:
    pairs = make_realistic_pairs(options.data, round(100_000 * options.scale))
    write_rows(({"ground_truth_answer": r, "answer": a} for r, a in pairs), scratch / "in.jsonl")
    line = "grade", scratch / "in.jsonl", "-o", scratch / "out.jsonl"
    ours = statistics.median(time_command(*line)[0] for _ in range(3))
    graded = read_rows(scratch / "out.jsonl")
    verdicts = {(s["ground_truth_answer"], s["answer"]): s["is_correct"] for s in graded}
    print_row(
        "prm grade, whole command", seconds=ours, answers=len(pairs), distinct_pairs=len(verdicts)
    )
    for best in list_peer_settings(options):
        own = pairs if best else subsample_evenly(pairs, 10_000)
        theirs, seconds = time_in_new_process(_run_math_verify, own, best, tuned=best)
        print_row(
            f"Math-Verify, {'cached, on all cores' if best else 'as it comes'}",
            seconds=seconds,
            answers=len(own),
            ratio_of_rates=seconds / len(own) * len(pairs) / ours,
            other_verdicts=sum(verdicts[pair] != v for pair, v in zip(own, theirs, strict=True)),
        )
