"""What a labelling database holds: ratings, raw PRM800K rows, and each labeller's agreement."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from prm import files
from prm.data.jsonl import Record, copy_with_fields
from prm.data.records import get_steps, has_ratings, replace_ratings
from prm.labels.people.database import Database
from prm.labels.people.tasks import (
    COMPLETED,
    compute_task_keys,
    get_chosen_text,
    get_ratings,
    matches_gold,
)

_FINISHED = "json_extract(label, '$.finish_reason') IS NOT NULL"


def read_ratings(
    samples: Sequence[Record], database: files.PathLike, phase: int = 2
) -> list[Record]:
    """The samples with `ratings` set. Of two completed labels, the one begun first counts."""
    with contextlib.closing(Database(database)) as opened:
        finished = reversed(opened.assignments(_FINISHED))
    labels = {a["key"]: a["label"] for a in finished if a["label"]["finish_reason"] in COMPLETED}

    def rated(sample: Record, key: str) -> Record:
        if sample.get("alternative"):
            return sample
        if key not in labels and has_ratings(sample):
            return sample
        steps, label = get_steps(sample), labels.get(key, {"steps": []})
        return replace_ratings(copy_with_fields(sample, steps=steps), get_ratings(steps, label))

    return list(map(rated, samples, compute_task_keys(samples, phase), strict=True))


def export_prm800k(database: files.PathLike) -> list[Record]:
    """Every finished label as a raw PRM800K row. Safe while the page is being served."""
    with contextlib.closing(Database(database)) as opened:
        return [_make_raw_row(assignment) for assignment in opened.assignments(_FINISHED)]


def _make_raw_row(assignment: Record) -> Record:
    time = datetime.fromtimestamp(assignment["touched"], UTC).replace(tzinfo=None)
    kind, task = assignment["kind"], assignment["body"]
    return {
        "labeler": assignment["labeller"],
        "timestamp": time.isoformat(),
        "generation": -1 if kind == "screening" else task["generation"],
        "is_quality_control_question": kind == "quality",
        "is_initial_screening_question": kind == "screening",
        "question": task["question"],
        "label": assignment["label"] | {"total_time": round(1000 * assignment["seconds"])},
    }


def agreement(database: files.PathLike) -> list[Record]:
    """One row per labeller. `screening`, `quality` and `peers` are [agreed, compared]."""
    with contextlib.closing(Database(database)) as opened:
        finished = opened.assignments(_FINISHED)
        labellers = opened.run("SELECT name, passed FROM labellers ORDER BY rowid")
    verdicts: dict[tuple[str, str], list[bool]] = defaultdict(list)
    by_task = defaultdict(list)
    for one in finished:
        completed = one["label"]["finish_reason"] in COMPLETED
        if one["kind"] != "work":
            verdict = matches_gold(one["body"], one["label"])
            verdicts[one["labeller"], one["kind"]].append(verdict)
            continue
        verdicts[one["labeller"], "work"].append(completed)
        if completed:
            by_task[one["task"]].append(one)
    for labels in by_task.values():
        for one, other in itertools.permutations(labels, 2):
            verdicts[one["labeller"], "peers"].append(
                _has_same_errors(one["label"], other["label"])
            )
    return [
        {
            "labeller": name,
            "passed": None if passed is None else bool(passed),
            "completed": sum(verdicts[name, "work"]),
            "skipped": verdicts[name, "work"].count(False),
        }
        | {
            kind: [sum(verdicts[name, kind]), len(verdicts[name, kind])]
            for kind in ("screening", "quality", "peers")
        }
        for name, passed in labellers
    ]


def _has_same_errors(one: Record, other: Record) -> bool:
    """Whether two people called the same steps wrong, among those that both rated."""
    for ours, theirs in zip(one["steps"], other["steps"], strict=False):
        wrong = {c["text"]: c["rating"] == -1 for c in theirs["completions"]}
        for candidate in ours["completions"]:
            if wrong.get(candidate["text"]) == (candidate["rating"] != -1):
                return False
        if get_chosen_text(ours) != get_chosen_text(theirs):
            break
    return True


def format_agreement(rows: list[Record]) -> str:
    def share(agreed: int, compared: int) -> str:
        return f"{agreed}/{compared} ({agreed / compared:.0%})" if compared else "-"

    table = [["labeller", "completed", "skipped", "passed", "screening", "quality", "peers"]]
    for row in rows:
        passed = {None: "-", True: "yes", False: "no"}[row["passed"]]
        shares = [share(*row[kind]) for kind in ("screening", "quality", "peers")]
        table.append([row["labeller"], str(row["completed"]), str(row["skipped"]), passed, *shares])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in table
    )
