"""Best-of-N and voting over a pool of scored samples, with intervals over problems."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from prm.analysis.intervals import compute_interval, resample_means
from prm.analysis.pools import Pool, Pools, apply_seen_policy, collect_pools, is_probability
from prm.analysis.ranking import compute_best_of_n, compute_vote_accuracy
from prm.data.formats import parse_samples
from prm.data.jsonl import Record
from prm.errors import UserError
from prm.grading import equivalence
from prm.progress import make_progress_bar

MAX_POOL_SIZE = 10**5


def compute_answer_classes(answers: Sequence[str | None], size: int) -> np.ndarray:
    """Numbers equivalent answers alike, from 1, whatever their order. Other slots get 0."""
    keys = {a: repr(equivalence.get_answer_key(a)) for a in set(answers) if a is not None}
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values())), 1)}
    classes = [0 if answer is None else numbers[keys[answer]] for answer in answers]
    return np.array(classes + [0] * (size - len(answers)))


def _compute_curves(
    key: str, pool: Pool, size: int, ns: list[int], pools: Pools, squashed: set[str]
) -> dict[tuple[str, str], np.ndarray]:
    """One problem's accuracy at each N, by (section of the report, method)."""
    correct, flawless = (pool.column(name, size)[:, 0] for name in ("correct", "flawless"))
    curves, weights = {}, {"majority": np.ones(size)}
    for name in pools.models:
        keys = pool.column(f"score {name}", size, -np.inf, width=2)
        keys[: len(pool.answers), 1] = np.nan_to_num(keys[: len(pool.answers), 1])
        curves["accuracy", name] = compute_best_of_n(keys, correct, ns)
        if pools.has_ratings:
            curves["all_steps_right", name] = compute_best_of_n(keys, flawless, ns)
        sigmoid = np.exp(-np.logaddexp(0, -keys[:, 0]))
        weights[f"{name}_weighted"] = sigmoid if name in squashed else keys[:, 0]
    if pools.has_answers:
        classes = compute_answer_classes(pool.answers, size)
        votes = compute_vote_accuracy(
            classes, correct, weights, ns, zlib.crc32(key.encode(errors="replace"))
        )
        curves |= {("accuracy", name): curve for name, curve in votes.items()}
    curves["accuracy", "oracle"] = compute_best_of_n(correct, correct, ns)
    for name in pools.rule_names:
        finished = np.arange(size)[:, None] < len(pool.answers)
        keys = np.hstack([finished, pool.column(name, size)])
        curves["scoring_rules", name] = compute_best_of_n(keys, correct, ns)
    return curves


def summarise_curves(by_problem: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {
        "accuracy": {name: a.mean(axis=0).round(10).tolist() for name, a in by_problem.items()},
        "interval": {name: compute_interval(resample_means(a)) for name, a in by_problem.items()},
    }


def _group_problems(pools: Pools, by: str, sizes: list[int]) -> dict[str, np.ndarray]:
    members = list(pools.by_id.values())
    if by != "difficulty":
        labels = np.array([pool.group for pool in members])
        return {label: np.flatnonzero(labels == label) for label in sorted(set(labels.tolist()))}
    rates = np.array([sum(pool.columns["correct"]) for pool in members]) / sizes
    quintiles = np.array_split(np.argsort(-rates, kind="stable"), 5)
    names = ["quintile 1 (easiest)", *(f"quintile {i}" for i in (2, 3, 4)), "quintile 5 (hardest)"]
    return {name: index for name, index in zip(names, quintiles, strict=True) if len(index)}


def _describe_misfiled_answers(pools: Pools) -> str | None:
    """Detects samples that were filed under the wrong problems.

    Small numbers match other problems' references by chance, so only longer references count.
    """
    references = {p.reference for p in pools.by_id.values() if len(p.reference or "") > 2}
    own_count = other_count = 0
    for pool in pools.by_id.values():
        own_count += sum(map(bool, pool.columns["correct"]))
        other_count += sum(a != pool.reference and a in references for a in pool.answers)
    sample_count = sum(pool.size for pool in pools.by_id.values())
    if other_count <= max(3 * own_count, sample_count / 10, 10):
        return None
    return (
        f"{other_count} answers equal another problem's reference, and only {own_count} their own:"
        " check that the samples are filed under the right problems"
    )


def evaluate(
    samples: Iterable[Record],
    n: Sequence[int] | None = None,
    *,
    pool_size: int | None = None,
    reduce: str | None = None,
    neutral: str | None = None,
    by: str | None = None,
    compare: Sequence[str] | None = None,
    table4: bool = False,
    seen: str = "stop",
) -> dict[str, Any]:
    """The report of `prm eval`, which docs/commands.md describes."""
    pools = collect_pools(
        apply_seen_policy(parse_samples(samples), seen), reduce, neutral, by, table4
    )
    sizes = [pool.size for pool in pools.by_id.values()]
    report: dict[str, Any] = {"problems": len(sizes)}
    notes = []
    if pool_size is not None:
        if pool_size > MAX_POOL_SIZE:
            raise UserError(f"--pool-size is above the limit of {MAX_POOL_SIZE:,}")
        if pool_size < max(sizes):
            raise UserError(f"--pool-size is {pool_size}, but a problem has {max(sizes)} samples")
        sizes = [pool_size] * len(sizes)
    elif min(sizes) < max(sizes):
        notes.append(
            f"pools differ in size, from {min(sizes)} to {max(sizes)}: each problem draws from its"
            " own, and N stops at the smallest; --pool-size counts missing samples as unfinished"
        )
    answers = [answer for pool in pools.by_id.values() for answer in pool.answers]
    if any(answers) and not pools.has_answers:
        unknown = f"{answers.count(None)} graded rows have no `answer`, and none was found in them"
        notes.append(f"{unknown}: they count as finished, and voting is left out")
    if cut_off_count := sum(pool.cut_off for pool in pools.by_id.values()):
        report["cut_off"] = cut_off_count
        notes.append(f"{cut_off_count} samples were cut off at a token limit, and count as wrong")
    if misfiled_note := _describe_misfiled_answers(pools):
        notes.append(misfiled_note)
    if notes:
        report["note"] = "; ".join(notes)
    smallest = min(sizes)
    ns = sorted(set(n or [*(2**i for i in range(smallest.bit_length())), smallest]))
    if ns[0] < 1 or ns[-1] > smallest:
        raise UserError(f"N must be from 1 to {smallest}, the size of the smallest pool, not {ns}")

    equivalence.wait_for_parsing(equivalence.parse_ahead(answers))
    squashed = {name for name in pools.models if not is_probability(pools, name)}
    rows = [
        _compute_curves(key, pool, size, ns, pools, squashed)
        for (key, pool), size in zip(
            make_progress_bar("ranking", pools.by_id.items()), sizes, strict=True
        )
    ]
    sections: dict[str, dict[str, np.ndarray]] = {}
    for section, name in rows[0]:
        sections.setdefault(section, {})[name] = np.array([row[section, name] for row in rows])
    methods = sections.pop("accuracy")
    report |= {"n": ns, **summarise_curves(methods)}
    report |= {section: summarise_curves(by_problem) for section, by_problem in sections.items()}
    if by:
        report["by"] = {
            label: {
                "problems": len(index),
                **summarise_curves({k: a[index] for k, a in methods.items()}),
            }
            for label, index in _group_problems(pools, by, sizes).items()
        }
    if compare:
        names = [name.removesuffix("_score") for name in compare]
        if len(names) != 2 or not set(names) <= methods.keys():
            raise UserError(f"--compare takes two of {', '.join(methods)}")
        report["difference"] = summarise_curves(
            {" - ".join(names): methods[names[0]] - methods[names[1]]}
        )
    return report
