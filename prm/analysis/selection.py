"""Rules that choose which solutions to label. They see only what is known before labelling."""

import array
import collections
import dataclasses
import functools
import math
import pickle
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from prm import files
from prm.analysis import PAPER_INCORRECT_FRACTION, coverage
from prm.analysis.candidates import Candidate, Candidates, sort_by_score
from prm.analysis.scoring_rules import (
    compute_step_log_scores,
    get_probs_field,
    get_ranking_key,
    list_score_names,
)
from prm.data.formats import parse_samples
from prm.data.jsonl import Record, copy_with_fields, format_location
from prm.data.records import (
    fingerprint_problem,
    get_steps,
    grade,
    has_solution,
    is_finished,
    pair_with_problem_ids,
)
from prm.errors import UserError


def _select_uniform(pool: Candidates, n: int) -> list[int]:
    """The generator's own distribution, repeats included. A smaller n is a prefix of a larger."""
    return pool.rng.permutation([c.index for c in pool.finished])[:n].tolist()


def _select_distinct(pool: Candidates, n: int) -> list[int]:
    return [candidate.index for candidate in pool.fresh[:n]]


def _select_convincing(
    pool: Candidates, n: int, incorrect_fraction: float = PAPER_INCORRECT_FRACTION
) -> list[int]:
    """The paper's rule: the top wrong answers for a fraction of `n`, then the top of the rest."""
    best = sort_by_score(pool.fresh)
    wrong = [c.index for c in best if not c.correct][: round(incorrect_fraction * n)]
    taken = set(wrong)
    return (wrong + [c.index for c in best if c.index not in taken])[:n]


def _select_uncertain(pool: Candidates, n: int) -> list[int]:
    """The solutions on whose labelled steps the selector's entropy is expected to be largest."""

    def entropy(candidate: Candidate) -> float:
        total, reached = 0.0, 1.0
        for log_good in candidate.step_logs:
            good = min(max(math.exp(log_good), 1e-9), 1 - 1e-9)
            total -= reached * (good * math.log(good) + (1 - good) * math.log(1 - good))
            reached *= good
        return total

    return [c.index for c in sorted(pool.fresh, key=entropy, reverse=True)[:n]]


def _select_diverse(pool: Candidates, n: int) -> list[int]:
    """Farthest-first among the selector's step probabilities, from the most convincing one."""
    best = sort_by_score(pool.fresh)
    if not best:
        return []
    grid = np.linspace(0, 1, 8)
    profiles = np.array(
        [np.interp(grid, np.linspace(0, 1, len(c.step_logs)), np.exp(c.step_logs)) for c in best]
    )
    chosen, distance = [], np.full(len(best), np.inf)
    for _ in range(min(n, len(best))):
        chosen.append(int(distance.argmax()))
        distance = np.minimum(distance, np.linalg.norm(profiles - profiles[chosen[-1]], axis=1))
        distance[chosen[-1]] = -1
    return [best[i].index for i in chosen]


@dataclasses.dataclass(frozen=True)
class Rule:
    choose: Callable[[Sequence[Candidates], int], list[list[int]]]
    needs_grades: bool = True
    needs_scores: bool = True
    needs_steps: bool = False  # Step scores, where it needs scores at all.
    needs_text: bool = False  # Without it, solutions are only told apart.


def _apply_per_problem(
    rule: Callable[[Candidates, int], list[int]],
) -> Callable[..., list[list[int]]]:
    return lambda pools, n: [rule(pool, n) for pool in pools]


RULES = {
    "uniform": Rule(_apply_per_problem(_select_uniform), needs_grades=False, needs_scores=False),
    "distinct": Rule(_apply_per_problem(_select_distinct), needs_grades=False, needs_scores=False),
    "convincing": Rule(_apply_per_problem(_select_convincing)),
    "uncertain": Rule(_apply_per_problem(_select_uncertain), needs_grades=False, needs_steps=True),
    "diverse": Rule(_apply_per_problem(_select_diverse), needs_grades=False, needs_steps=True),
    "departures": Rule(_apply_per_problem(coverage.select_departures), needs_text=True),
    "coverage": Rule(coverage.select_by_coverage, needs_scores=False, needs_text=True),
}


def find_rule(name: str, incorrect_fraction: float = PAPER_INCORRECT_FRACTION) -> Rule:
    if name not in RULES:
        raise UserError(f"no selection rule is called {name!r}; choose from {', '.join(RULES)}")
    if not 0 <= incorrect_fraction <= 1:
        raise UserError(f"incorrect_fraction={incorrect_fraction} must be from 0 to 1")
    if name == "convincing":
        return Rule(
            _apply_per_problem(
                functools.partial(_select_convincing, incorrect_fraction=incorrect_fraction)
            )
        )
    return RULES[name]


def make_problem_rng(seed: int, key: str) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, zlib.crc32(key.encode(errors="replace"))])


def _get_comparable_steps(sample: Record, rule: Rule) -> tuple[str, ...]:
    steps = get_steps(sample)
    return tuple(steps) if rule.needs_text else (files.hash_json(steps),)


def _make_candidate(index: int, sample: Record, rule: Rule, model: str) -> Candidate:
    key = None
    step_logs: Sequence[float] = ()
    if rule.needs_scores:
        key, probs = get_ranking_key(sample, model), sample.get(get_probs_field(model))
        if key is None or (rule.needs_steps and not probs):
            field = get_probs_field(model) if rule.needs_steps else f"{model}_score"
            raise UserError(
                f"{format_location(sample)}: this rule needs `{field}`; run `prm score` first"
            )
        step_logs = compute_step_log_scores(probs or ()) if rule.needs_steps else ()
    # Rows without text cannot be told apart, so none counts as a repeat.
    steps = _get_comparable_steps(sample, rule) if has_solution(sample) else (f"row {index}",)
    return Candidate(index, steps, bool(sample.get("is_correct")), key or (0.0, 0.0), step_logs)


def _get_default_model(first: Record) -> str:
    names = list_score_names(first)
    return "orm" if "orm" in names and "prm" not in names else "prm"


def _get_match_key(problem_id: str, row: Record) -> str:
    return fingerprint_problem(row["problem"]) if row.get("problem") else problem_id


def select(
    samples: Iterable[Record],
    n: int,
    rule: str = "convincing",
    seed: int = 0,
    model: str | None = None,
    labelled: Iterable[Record] = (),
    incorrect_fraction: float = PAPER_INCORRECT_FRACTION,
) -> list[Record]:
    """Keeps `n` finished samples of each problem, in input order. None repeats a `labelled` one."""
    found = find_rule(rule, incorrect_fraction)
    if rule != "convincing" and incorrect_fraction != PAPER_INCORRECT_FRACTION:
        raise UserError(f"incorrect_fraction applies to the rule convincing, not to {rule}")
    if n < 1:
        raise UserError(f"the number of samples to keep must be at least 1, not {n}")
    # Labelled rows are matched by id or by problem text, since either file may lack `unique_id`.
    earlier: dict[str, list[Record]] = collections.defaultdict(list)
    for key, row in pair_with_problem_ids(parse_samples(labelled)):
        row = (
            copy_with_fields(row, steps=_get_comparable_steps(row, found))
            if has_solution(row)
            else row
        )
        earlier[_get_match_key(key, row)].append(row)
    match_keys: dict[str, str] = {}
    rows = grade(samples, only_missing=True) if found.needs_grades else parse_samples(samples)
    finished: dict[str, list[Candidate]] = {}
    offsets = array.array("q")
    first: Record = {}
    name = ""
    # Rows wait on disk, since few of a large file's are kept.
    with tempfile.SpooledTemporaryFile(2**26) as spool:
        for key, row in pair_with_problem_ids(rows):
            if key not in finished:
                finished[key], match_keys[key] = [], _get_match_key(key, row)
            pool = finished[key]
            if is_finished(row) or not _has_finish_information(row):
                if not name:
                    first, name = row, model or _get_default_model(row)
                if (
                    found.needs_scores
                    and not model
                    and name == "orm"
                    and "prm" in list_score_names(row)
                ):
                    raise UserError(
                        f"{format_location(first)}: no `prm_score`, though"
                        f" {format_location(row)} has one"
                    )
                pool.append(_make_candidate(len(offsets), row, found, name))
                offsets.append(spool.tell())
                spool.write(pickle.dumps(row))
        pools = [
            Candidates(
                pool, earlier.get(match_keys[key]) or earlier[key], make_problem_rng(seed, key)
            )
            for key, pool in finished.items()
        ]
        kept = []
        for index in sorted(i for chosen in found.choose(pools, n) for i in chosen):
            spool.seek(offsets[index])
            kept.append(pickle.load(spool))
    return kept


def _has_finish_information(sample: Record) -> bool:
    return "answer" in sample or has_solution(sample) or "finish_reason" in sample
