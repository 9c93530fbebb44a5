"""Reduces a stream of samples to the few numbers per sample that evaluation needs."""

import array
import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prm.analysis.scoring_rules import (
    TABLE_4,
    check_score_name,
    compute_log_score,
    get_probs_field,
    get_ranking_key,
    list_score_names,
)
from prm.data.jsonl import Record, format_location
from prm.data.records import (
    format_answer,
    get_final_answer,
    grade,
    is_cut_off,
    is_finished,
    pair_with_problem_ids,
)
from prm.errors import UserError
from prm.grading import equivalence
from prm.progress import log_message, make_progress_bar


@dataclasses.dataclass
class Pool:
    """One problem's samples, as columns. Only finished samples have scores."""

    group: Any = None
    reference: str | None = None
    unfinished: int = 0
    cut_off: int = 0  # Of the unfinished samples.
    answers: list[str | None] = dataclasses.field(default_factory=list)
    columns: dict[str, array.array] = dataclasses.field(  # type: ignore[type-arg]
        default_factory=lambda: collections.defaultdict(lambda: array.array("d"))
    )

    @property
    def size(self) -> int:
        return len(self.answers) + self.unfinished

    def column(self, name: str, size: int, fill: float = 0.0, width: int = 1) -> np.ndarray:
        """[size, width], with `fill` in the slots of unfinished and missing samples."""
        values = np.array(self.columns[name]).reshape(-1, width)
        return np.vstack([values, np.full((size - len(values), width), fill)])


def apply_seen_policy(samples: Iterable[Record], seen: str) -> Iterator[Record]:
    """Applies `--seen` to rows whose problem the scoring model was trained on."""
    leaked, first, rows = set(), None, 0
    for sample in samples:
        if sample.get("seen_in_training"):
            leaked.add(sample.get("problem") or sample.get("unique_id"))
            first, rows = first or sample, rows + 1
            if seen != "allow":
                continue
        yield sample
    if first is not None:
        name = str(first.get("unique_id") or first.get("problem"))[:60]
        report = f"{len(leaked)} problems ({rows} rows) were seen in training, first {name!r}"
        if seen == "stop":
            raise UserError(f"{format_location(first)}: {report}; pass --seen drop or --seen allow")
        log_message(f"{report}: {'dropped' if seen == 'drop' else 'kept'}")


@dataclasses.dataclass
class Pools:
    by_id: dict[str, Pool]
    models: list[str]
    has_answers: bool
    has_ratings: bool
    rule_names: list[str]


def _check_reference(pool: Pool, sample: Record) -> None:
    """Two references for one problem suggest that predictions were read as the reference."""
    if (value := sample.get("ground_truth_answer")) == pool.reference:
        return
    reference = format_answer(value)
    if reference and pool.reference and not equivalence.is_equivalent(pool.reference, reference):
        raise UserError(
            f"{format_location(sample)}: one problem has the references {pool.reference!r:.30} and"
            f" {reference!r:.30}; pass --field ground_truth_answer=COLUMN,"
            " or give each problem a `unique_id`"
        )
    pool.reference = pool.reference or reference


def collect_pools(
    samples: Iterable[Record],
    reduce: str | None = None,
    neutral: str | None = None,
    by: str | None = None,
    table4: bool = False,
) -> Pools:
    pools: dict[str, Pool] = {}
    models: set[str] | None = None
    first: Record = {}
    spellings: dict[str | None, str | None] = {}
    rule_names: dict[str, None] = {}
    has_answers = has_ratings = True
    row_count, reference_count, reference_location = 0, 0, ""
    graded = grade((s for s in samples if not s.get("alternative")), only_missing=True)
    for key, sample in make_progress_bar("reading", pair_with_problem_ids(graded), unit="row"):
        pool = pools.get(key) or pools.setdefault(key, Pool())
        if by is not None and by != "difficulty":
            if by not in sample or (pool.size and pool.group != str(sample[by])):
                raise UserError(
                    f"{format_location(sample)}: --by needs one `{by}` for each problem"
                )
            pool.group = str(sample[by])
        _check_reference(pool, sample)
        row_count += 1
        if sample.get("text_from_solution") and (sample["is_correct"] or not is_finished(sample)):
            reference_count, reference_location = reference_count + 1, format_location(sample)
        if not is_finished(sample):
            pool.unfinished += 1
            pool.cut_off += is_cut_off(sample)
            continue
        names = list_score_names(sample)
        if models is None:
            models, first = names, sample
            for name in names:
                check_score_name(name)
        elif names != models:
            name = min(names ^ models)
            lacks, has = (sample, first) if name in models else (first, sample)
            raise UserError(
                f"{format_location(lacks)}: no `{name}_score`, though"
                f" {format_location(has)} has one"
            )
        if reduce or neutral or table4:
            stepwise = [
                name for name in sorted(names) if sample.get(get_probs_field(name)) is not None
            ]
            if not stepwise:
                raise UserError(
                    f"{format_location(sample)}: a scoring rule needs step scores (`rating_probs`)"
                )
            for name, rule in itertools.product(stepwise, TABLE_4 if table4 else ()):
                title = "{}, neutral is {}".format(*rule)
                title = f"{name}: {title}" if len(stepwise) > 1 else title
                rule_names[title] = None
                pool.columns[title].append(compute_log_score(sample[get_probs_field(name)], *rule))
        answer, ratings = get_final_answer(sample), sample.get("ratings")
        has_answers &= answer is not None
        has_ratings &= bool(ratings) and (-1 in ratings or None not in ratings)
        pool.answers.append(spellings.setdefault(answer, answer))
        pool.columns["correct"].append(sample["is_correct"])
        pool.columns["flawless"].append(has_ratings and -1 not in ratings)
        for name in names:
            pool.columns[f"score {name}"].extend(
                get_ranking_key(sample, name, reduce, neutral) or ()
            )
    if not pools:
        raise UserError("no samples are left to evaluate")
    if reference_count > 0.95 * row_count:
        raise UserError(
            f"{reference_location}: the only solutions are in `solution`, and seem to be the data"
            " set's own; pass --field text=COLUMN, or --field text=solution if a model wrote them"
        )
    has_ratings &= models is not None
    return Pools(
        dict(sorted(pools.items())), sorted(models or ()), has_answers, has_ratings, [*rule_names]
    )


def is_probability(pools: Pools, model: str) -> bool:
    scores = (pool.columns[f"score {model}"][::2] for pool in pools.by_id.values())
    return all(min(s, default=0) >= 0 and max(s, default=-math.inf) <= 1 + 1e-6 for s in scores)
