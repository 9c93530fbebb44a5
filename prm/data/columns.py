"""The generic row format: finds the problem, the reference and the solutions among named columns.

It reads this project's own rows, MATH, GSM8K, OlympiadBench, chat messages, OpenR1, verl, vLLM
and monkey_business. Where two columns could have one role and differ, it raises an error.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from string import ascii_uppercase
from typing import Any

from prm.data.jsonl import Record
from prm.grading.extraction import extract_answer

# Within a role, a column of an earlier group takes precedence over those of a later one.
_PROBLEM_COLUMNS = (("problem",), ("question",), ("prompt", "input", "query", "instruction"))
_REFERENCE_COLUMNS = (
    ("ground_truth_answer",),
    (
        *("ground_truth", "reward_model.ground_truth", "gt", "gts", "gt_answer", "gold"),
        *("gold_answer", "expected_answer", "reference_answer", "correct_answer"),
    ),
    ("answer", "final_answer", "target", "reference"),
)
_TEXT_COLUMNS = (
    *("response", "completion", "output", "generation", "generated_text", "generated_solution"),
    *("model_output", "model_response"),
)
_POOL_COLUMNS = ("responses", "completions", "outputs", "generations", "samples")
_SOLUTION_COLUMNS = ((*_TEXT_COLUMNS, *_POOL_COLUMNS),)
# A null in one of these is a failed request. `generation` is also a number in PRM800K.
NULLABLE_SOLUTION_COLUMNS = frozenset(*_SOLUTION_COLUMNS) - {"generation"}
_PREDICTION_COLUMNS = (("pred", "prediction", "predicted_answer", "extracted_answer"),)
_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_CONTEXT_COLUMNS = ("body", "context", "passage", "story")
_CHOICE_COLUMNS = ("choices", "options")
_PER_SAMPLE_NAMES = {
    "is_corrects": "is_correct",
    "correctness_math_verify": "is_correct",
    "finish_reasons": "finish_reason",
}
_FOREIGN_COLUMNS = frozenset(
    name.partition(".")[0]
    for group in (
        *_PROBLEM_COLUMNS[1:],
        *_REFERENCE_COLUMNS[1:2],
        _CONTEXT_COLUMNS,
        _CHOICE_COLUMNS,
    )
    for name in group
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_DECODED_CHAT = re.compile(r"(?:system\n.*\n)?user\n(.*)\nassistant\n?", re.DOTALL)
_NUMBER_WITH_UNIT = re.compile(r"(-?[\d.,/]+) \([a-z][a-z ]+\)")
_MAX_METADATA_CHARACTERS = 80


class AmbiguousRowError(ValueError):
    """The row could be read in more than one way. `field` is the one that `--field` should set."""

    def __init__(self, cause: str, field: str) -> None:
        super().__init__(cause)
        self.field = field


def get_nested(row: Record, path: str) -> Any:
    """Returns the value at a column name, or at a dotted path of keys and indices; else None."""
    if path in row:
        return row[path]
    value: Any = row
    for key in path.split("."):
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def _find_column(
    row: Record, groups: Sequence[Sequence[str]], field: str, allows_numbers: bool = False
) -> str | None:
    for group in groups:
        values = {name: get_nested(row, name) for name in group}
        values = {
            name: value
            for name, value in values.items()
            if value is not None and (allows_numbers or not isinstance(value, int | float))
        }
        if len({str(value) for value in values.values()}) > 1:
            names = " and ".join(f"`{name}`" for name in values)
            raise AmbiguousRowError(f"{names} differ, and each could be `{field}`", field)
        if values:
            return next(iter(values))
    return None


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)
    )


def list_turns(conversation: list[Record], role: str) -> list[str]:
    """Returns the texts of the turns of `role`, which is `user` or `assistant`."""
    texts = []
    for turn in conversation:
        speaker = turn.get("role") or turn["from"]
        if _ROLES.get(speaker, speaker) == role:
            content = turn.get("content") or turn.get("value") or ""
            if not isinstance(content, str):
                content = "".join(part["text"] for part in content)
            texts.append(content)
    return texts


def _get_only_turn(conversation: list[Record], role: str, field: str) -> str | None:
    turns = list_turns(conversation, role)
    if len(turns) > 1:
        raise AmbiguousRowError(f"the conversation has {len(turns)} {role} turns", field)
    return turns[0] if turns else None


def _list_choices(row: Record) -> list[str]:
    choices: object = next((row[name] for name in _CHOICE_COLUMNS if row.get(name)), [])
    if isinstance(choices, dict):
        is_lettered = all(len(key) == 1 for key in choices)
        choices = list(choices.values()) if is_lettered else choices.get("text") or []
    if not isinstance(choices, list):
        return [str(choices)]
    return [str(choice) for choice in choices if not isinstance(choice, dict)]


def _read_problem(row: Record, conversation: list[Record] | None) -> str | None:
    column = _find_column(row, _PROBLEM_COLUMNS, "problem")
    problem: Any = row[column] if column else conversation
    if is_conversation(problem):
        problem = _get_only_turn(problem, "user", "problem")
    if not isinstance(problem, str):
        return problem  # Validation names the type.
    if column == "input" and (chat := _DECODED_CHAT.fullmatch(problem)):
        problem = chat[1]
    for name in _CONTEXT_COLUMNS:
        if isinstance(context := row.get(name), str) and context.strip() not in problem:
            problem = f"{context.strip()} {problem}"
    choices = _list_choices(row)
    if len(choices) == 1 and choices[0] not in problem:
        return f"{problem}\n{choices[0]}"
    lines = [
        choice
        if re.match(rf"\(?{letter} ?[).:]", choice, re.IGNORECASE)
        else f"({letter}) {choice}"
        for letter, choice in zip(ascii_uppercase, choices, strict=False)
    ]
    if len(choices) > 1 and not all(line in problem for line in lines):
        problem = "\n".join([problem, *lines])
    return problem


def normalise_reference(value: Any) -> Any:
    """Reduces a list of answers, or a worked solution that marks its answer, to the answer."""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        value = ", ".join(str(item).strip("$") for item in dict.fromkeys(value))
    if not isinstance(value, str):
        return value
    if "####" in value or "\\boxed" in value:
        return extract_answer(value) or value
    return match[1] if (match := _NUMBER_WITH_UNIT.fullmatch(value)) else value


def _resolve_choice(reference: Any, choices: list[str]) -> Any:
    """An integer beside choices is an index from 0, as in MMLU, and becomes that letter."""
    if type(reference) is not int or len(choices) < 2:
        return reference
    if not 0 <= reference < len(choices) or str(reference) in choices:
        cause = f"the answer {reference} is not clearly an index from 0 into the choices"
        raise AmbiguousRowError(cause, "ground_truth_answer")
    return ascii_uppercase[reference]


def _read_written_solution(row: Record, reference: Any) -> str | None:
    """Returns the data set's own solution: MATH's `solution`, or GSM8K's `answer`."""
    solution = row.get("solution")
    if isinstance(solution, list) and solution:
        solution = solution[0]
    if solution is None and isinstance(reference, str) and "####" in reference:
        return "\n\n".join(_CALCULATOR_NOTE.sub("", reference).splitlines())
    return solution if isinstance(solution, str) else None


def _split_pool(shared: Record, solutions: list[Any]) -> Iterator[Record]:
    """Other lists as long as `solutions` hold one value for each sample."""
    per_sample = {
        name: value
        for name, value in shared.items()
        if isinstance(value, list) and len(value) == len(solutions) and name not in _CHOICE_COLUMNS
    }
    for name in _PER_SAMPLE_NAMES.keys() & shared.keys() - per_sample.keys():
        if shared[name] is not None:
            raise ValueError(f"`{name}` must have one value for each of {len(solutions)} solutions")
    shared = {name: value for name, value in shared.items() if name not in per_sample}
    for index, solution in enumerate(solutions):
        values = {_PER_SAMPLE_NAMES.get(name, name): v[index] for name, v in per_sample.items()}
        yield shared | values | _read_solution(solution)


def _read_solution(value: Any) -> Record:
    """Reads text, a conversation, or one choice of vLLM's or OpenAI's output."""
    if is_conversation(value):
        return {"text": _get_only_turn(value, "assistant", "text") or ""}
    if not isinstance(value, dict):
        return {"text": "" if value is None else value}
    message = value.get("message") or value
    if not message.keys() & {"text", "content"}:
        raise AmbiguousRowError(f"a solution has the keys {', '.join(value)}, and no text", "text")
    fields = {"text": message.get("text") or message.get("content") or ""}
    reason = value.get("finish_reason")
    return fields | {"finish_reason": reason} if reason else fields


def _read_missing_solutions(
    row: Record, conversation: list[Record] | None, is_explicit: bool
) -> str | list[str] | None:
    """For a row with no value in a solution column: a blank, an empty pool, or the chat's reply."""
    if null_columns := {name for name in NULLABLE_SOLUTION_COLUMNS if row.get(name, 0) is None}:
        return "" if null_columns.isdisjoint(_POOL_COLUMNS) else []
    if is_explicit:
        return ""
    reply = _get_only_turn(conversation, "assistant", "text") if conversation else None
    if reply is not None and row.get("solution"):
        raise AmbiguousRowError(
            "`solution` and the chat's reply could each be the solution", "text"
        )
    if reply is not None:
        check_no_other_solution(row)
    return reply


def _is_own_sample(row: Record) -> bool:
    return row.get("steps") is not None or isinstance(row.get("text"), str)


def read_columns(row: Record, explicit_fields: Collection[str] = ()) -> Iterator[Record]:
    """Yields the row's samples, or its problem if it has none.

    `answer` is the prediction in this project's samples. Elsewhere it is the reference.
    """
    is_own_sample = _is_own_sample(row) and not {"text", "steps"} & set(explicit_fields)
    if is_own_sample and _FOREIGN_COLUMNS.isdisjoint(row):
        yield row
        return
    conversation = next(
        (row[c] for c in _CONVERSATION_COLUMNS if is_conversation(row.get(c))), None
    )
    column = "text" if row.get("text") is not None else None
    if not (column or _is_own_sample(row)):
        column = _find_column(row, _SOLUTION_COLUMNS, "text")
    solutions = row[column] if column else None
    if solutions is None and not _is_own_sample(row):
        solutions = _read_missing_solutions(row, conversation, "text" in explicit_fields)
    has_solution = solutions is not None or _is_own_sample(row)
    prediction_column = (
        None if has_solution else _find_column(row, _PREDICTION_COLUMNS, "answer", True)
    )
    # Without a solution, this project's samples have a reference, a verdict or a prediction.
    is_answer_only = not has_solution and ("ground_truth_answer" in row or "is_correct" in row)
    answer_is_prediction = "answer" in explicit_fields and (has_solution or is_answer_only)
    answer_is_prediction |= is_own_sample or (is_answer_only and not prediction_column)

    record = dict(row)
    candidates = {k: v for k, v in row.items() if k != "answer" or not answer_is_prediction}
    reference_column = _find_column(candidates, _REFERENCE_COLUMNS, "ground_truth_answer", True)
    raw_reference = get_nested(row, reference_column) if reference_column else None
    reference = raw_reference
    if reference_column != "ground_truth_answer" or "ground_truth_answer" in explicit_fields:
        reference = _resolve_choice(normalise_reference(raw_reference), _list_choices(row))
    written_solution = _read_written_solution(row, raw_reference)
    if reference in (None, "") and written_solution and not is_own_sample:
        reference = extract_answer(written_solution) or reference
    has_own_problem = is_own_sample and isinstance(row.get("problem"), str)
    if (problem := None if has_own_problem else _read_problem(row, conversation)) is not None:
        record["problem"] = problem

    is_problem = not (has_solution or prediction_column or "is_correct" in row) and (
        "ground_truth_answer" not in row or "answer" not in row or not answer_is_prediction
    )
    is_scored = any(name.endswith(("_score", "_probs")) for name in row)
    if is_problem and not (is_answer_only and is_scored):
        record.pop("ground_truth_answer", None)
        if problem is not None and record.get("question") == problem:
            del record["question"]
        if reference_column not in (None, "answer") and row.get("answer", reference) != reference:
            record["source_answer"] = row["answer"]
        if reference is not None:
            record["answer"] = reference
        if isinstance(row.get("solution"), list):
            record["source_solution"] = row["solution"]
        yield record | {"solution": written_solution} if written_solution else record
        return
    if "answer" in record and not answer_is_prediction:
        answer = record.pop("answer")
        if answer != reference:
            record["source_answer"] = answer
    if reference is not None:
        record["ground_truth_answer"] = reference
    if prediction_column:
        column, record["answer"] = prediction_column, row[prediction_column]
    if isinstance(solutions, list) and not is_conversation(solutions):
        if column == "completions" and "prompt" in row and reference is None:
            raise AmbiguousRowError("`completions` could be steps or whole solutions", "steps")
        shared = {k: v for k, v in record.items() if k != column and not is_conversation(v)}
        yield from _split_pool(shared, solutions)
    else:
        yield record if solutions is None else record | _read_solution(solutions)


def _could_be_solution(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_could_be_solution, value))
    return isinstance(value, str) and (
        (len(value) > _MAX_METADATA_CHARACTERS and " " in value) or bool(extract_answer(value))
    )


def check_no_other_solution(problem: Record) -> None:
    """Refuses to read a problem's own solution if another column could hold a model's."""
    known = {
        "solution",
        "source_solution",
        *_CONVERSATION_COLUMNS,
        *_CONTEXT_COLUMNS,
        *_CHOICE_COLUMNS,
    }
    known.update(*_PROBLEM_COLUMNS, *_REFERENCE_COLUMNS)
    for name, value in problem.items():
        if name not in known and _could_be_solution(value):
            raise AmbiguousRowError(f"`solution` and `{name}` could each be the solution", "text")
