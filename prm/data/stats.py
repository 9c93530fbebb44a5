"""The paper's Table 3, for any labelled file."""

import collections
from typing import Any

from prm.data.formats import ReadOptions, Sources, read_samples
from prm.data.records import get_problem_id, grade, has_solution, list_labelled_steps


def label_stats(sources: Sources, options: ReadOptions = ReadOptions()) -> dict[str, Any]:
    """Counts the labels that training would use, and the rows that it would leave out."""
    dropped: collections.Counter[str] = collections.Counter()
    labels = dict.fromkeys(["-1", "0", "1"], 0)
    problems, solutions = set(), 0

    def gradable() -> Any:
        nonlocal solutions
        for sample in read_samples(sources, options, dropped=dropped):
            problems.add(get_problem_id(sample))
            for _, rating in list_labelled_steps(sample):
                labels[str(rating)] += 1
            if has_solution(sample) and not sample.get("alternative"):
                solutions += 1
                if {sample.get("is_correct"), sample.get("ground_truth_answer")} != {None}:
                    yield sample

    correct = [sample["is_correct"] for sample in grade(gradable(), only_missing=True)]
    total = sum(labels.values())
    return {
        "problems": len(problems),
        "solutions": solutions,
        "labels": labels,
        "solutions_ending_correctly": sum(correct) / len(correct) if correct else None,
        "steps_rated_positive": labels["1"] / total if total else None,
        "steps_not_rated_negative": 1 - labels["-1"] / total if total else None,
        "left_out": dict(dropped),
    }
