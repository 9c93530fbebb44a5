"""Samples become tasks, and finished labels become the samples' ratings.

A task holds PRM800K's `question` and `generation`. A phase 2 task is one solution, in the
question's `pre_generated_steps`. A phase 1 task is one problem, with all its `solutions`.
"""

from collections.abc import Sequence

from prm import files
from prm.data.formats import read_samples
from prm.data.jsonl import Record, format_location, read_rows
from prm.data.records import get_final_answer, get_steps, require_field
from prm.errors import UserError

Ratings = list[int | None]
COMPLETED = ("solution", "found_error")


def compute_task_keys(samples: Sequence[Record], phase: int) -> list[str]:
    """Names each sample's task by its content, so that repeats and reruns add nothing."""
    pairs = [(require_field(sample, "problem"), get_steps(sample)) for sample in samples]
    if phase == 2:
        return list(map(files.hash_json, pairs))
    solutions: dict[str, list[list[str]]] = {}
    for problem, steps in pairs:
        solutions.setdefault(problem, []).append(steps)
    keys = {
        problem: files.hash_json([problem, sorted(some)]) for problem, some in solutions.items()
    }
    return [keys[problem] for problem, _ in pairs]


def make_work_tasks(samples: Sequence[Record], phase: int) -> dict[str, Record]:
    tasks: dict[str, Record] = {}
    for key, sample in zip(compute_task_keys(samples, phase), samples, strict=True):
        if sample.get("alternative"):
            continue
        if phase == 1:
            task: Record = {"question": _make_question(sample), "generation": None, "solutions": []}
            tasks.setdefault(key, task)["solutions"].append(get_steps(sample))
        elif get_steps(sample):
            tasks.setdefault(key, _make_solution_task(sample))
    return tasks


def read_gold_tasks(path: files.PathLike) -> dict[str, Record]:
    """The solutions in a file whose first wrong step, or lack of one, is known."""
    # Screening and quality-control rows make good gold. Problems that defeated someone do not.
    samples = list(read_samples(path, keep_filtered=True))
    doubtful = {
        row["question"]["problem"]
        for row in read_rows(path)
        if "question" in row and isinstance(row.get("label"), dict)
        if row["label"].get("finish_reason") in ("give_up", "bad_problem")
    }
    answers: dict[str, dict[int | None, Record]] = {}
    for key, sample in zip(compute_task_keys(samples, phase=2), samples, strict=True):
        ratings = sample.get("ratings")
        if ratings is None or len(ratings) != len(get_steps(sample)):
            raise UserError(
                f"{format_location(sample)}: a gold solution needs `ratings`, one per step"
            )
        error = find_first_error(ratings)
        known = ratings and None not in ratings[:error]
        if known and not sample.get("alternative") and sample["problem"] not in doubtful:
            task = _make_solution_task(sample) | {"first_error": error}
            answers.setdefault(f"gold-{key}", {}).setdefault(error, task)
    # A solution on which the file's rows disagree has no gold answer.
    tasks = {key: task for key, one in answers.items() if len(one) == 1 for task in one.values()}
    if not tasks:
        raise UserError(f"{path}: no solution is rated up to its first wrong step or its end")
    return tasks


def _make_question(sample: Record) -> Record:
    question = {name: sample.get(name) for name in ("problem", "ground_truth_answer")}
    return question | {name: sample[name] for name in ["unique_id"] if name in sample}


def _make_solution_task(sample: Record) -> Record:
    question = _make_question(sample) | {
        "ground_truth_solution": sample.get("ground_truth_solution"),
        "pre_generated_steps": get_steps(sample),
        "pre_generated_answer": get_final_answer(sample),
        "pre_generated_verifier_score": sample.get("prm_score"),
    }
    return {"question": question, "generation": sample.get("generation") or 0}


def find_first_error(ratings: Ratings) -> int | None:
    return ratings.index(-1) if -1 in ratings else None


def get_chosen_text(step: Record) -> str | None:
    """The text with which the solution went on from this position, if it did."""
    if step["chosen_completion"] is not None:
        return step["completions"][step["chosen_completion"]]["text"]
    return step["human_completion"] and step["human_completion"]["text"]


def get_ratings(steps: Sequence[str], label: Record) -> Ratings:
    """The ratings that a label gives a solution, as far as it follows the labeller's path."""
    ratings: Ratings = [None] * len(steps)
    for index, (text, step) in enumerate(zip(steps, label["steps"], strict=False)):
        ratings[index] = {c["text"]: c["rating"] for c in step["completions"]}.get(text)
        if text != get_chosen_text(step) or ratings[index] == -1:
            break
    return ratings


def matches_gold(task: Record, label: Record) -> bool:
    ratings = get_ratings(task["question"]["pre_generated_steps"], label)
    return label["finish_reason"] in COMPLETED and find_first_error(ratings) == task["first_error"]
