"""PRM800K, raw and step-wise, as samples.

A raw row becomes its chosen path, then one `alternative` row for each other rated candidate.
An alternative rates only its last step, so every label appears once, after its own prefix.
Rows with one `tree` are trained together.
"""

from collections.abc import Iterator

from prm import files
from prm.data.jsonl import Record
from prm.grading.extraction import extract_answer


def get_drop_reason(raw: Record) -> str | None:
    """Why the paper leaves this row out of training, if it does."""
    if raw.get("is_initial_screening_question"):
        return "screening"
    if raw.get("is_quality_control_question"):
        return "quality_control"
    reason = raw["label"].get("finish_reason")
    return reason if reason in ("give_up", "bad_problem") else None


def _list_candidates(step: Record) -> list[tuple[str, int | None]]:
    """A position's (text, rating) pairs, with the one that the solution took first."""
    rated = [(option["text"], option.get("rating")) for option in step.get("completions") or ()]
    chosen, written = step.get("chosen_completion"), step.get("human_completion")
    if chosen is not None:
        if not 0 <= chosen < len(rated):
            raise IndexError(f"`chosen_completion` is {chosen}, of {len(rated)} completions")
        rated.insert(0, rated.pop(int(chosen)))
    elif written:
        rated.insert(0, (written if isinstance(written, str) else written["text"], 1))
    return rated


def convert_raw_row(raw: Record) -> Iterator[Record]:
    question = raw["question"]
    shared = {
        "problem": question["problem"],
        "ground_truth_answer": question.get("ground_truth_answer"),
        "generation": raw.get("generation"),
        "tree": files.hash_json([question["problem"], raw.get("labeler"), raw.get("timestamp")]),
    }
    steps: list[str] = []
    ratings: list[int | None] = []
    alternatives = []
    for candidates in filter(None, map(_list_candidates, raw["label"]["steps"])):
        past_error = -1 in ratings
        for text, rating in candidates if past_error else candidates[1:]:
            if rating is not None:
                alternatives.append(shared | _make_alternative([*steps, text], rating))
        steps.append(candidates[0][0])
        ratings.append(None if past_error else candidates[0][1])
    generated = question.get("pre_generated_steps") or []
    if generated[: len(steps)] == steps:
        steps = generated
    ratings += [None] * (len(steps) - len(ratings))
    answer = extract_answer("\n\n".join(steps))
    yield shared | {"steps": steps, "ratings": ratings, "answer": answer}
    yield from alternatives


def _make_alternative(steps: list[str], rating: int | None) -> Record:
    return {"steps": steps, "ratings": [*[None] * (len(steps) - 1), rating], "alternative": True}


def convert_stepwise_row(row: Record) -> Iterator[Record]:
    """One candidate to a row, with the `# Answer` part moved out of its text."""
    text, answer = row["next_response"], row.get("answer")
    if answer is not None:
        text = f"{text}\n\n# Answer\n\n{answer}"
    rating = row.get("rating")
    if rating is None and row.get("is_human_response") and row.get("is_preferred_response"):
        rating = 1
    problem = row["instruction"]
    sample = _make_alternative([*(row["responses"] or []), text], rating)
    yield sample | {
        "problem": problem,
        "answer": answer,
        "tree": files.hash_json(problem),
        "alternative": not row.get("is_solution"),
    }
