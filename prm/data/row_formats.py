"""The table of row formats. A new format is a converter and one entry in `ROW_FORMATS`."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from prm.data import prm800k
from prm.data.columns import (
    AmbiguousRowError,
    is_conversation,
    list_turns,
    normalise_reference,
    read_columns,
)
from prm.data.jsonl import Record
from prm.data.records import make_ratings
from prm.data.validation import parse_bool
from prm.grading.extraction import extract_answer

_STEP_TAG = "ки"
_FIRST_STEP = re.compile(r"Step 1:", re.IGNORECASE)
_SIGN_RATINGS = {"+": 1, "-": -1}


@dataclasses.dataclass
class SourceState:
    """What the rows of one source share while they are converted."""

    skipped: Counter[str]  # Rows that give no record, by reason.
    keep_filtered: bool = False
    explicit_fields: Collection[str] = ()
    problems: dict[str, Record] | None = None  # By `unique_id`, from `--problems`.
    first_filter: str | None = None


class RowFormat(NamedTuple):
    columns: frozenset[str]  # A row of this format has all of these, and satisfies `matches`.
    convert: Callable[[Record, SourceState], Iterator[Record]]
    matches: Callable[[Record], bool] = bool


def _omit(row: Record, *fields: str) -> Record:
    return {field: value for field, value in row.items() if field not in fields}


def _zip_columns(row: Record, *fields: str) -> Iterator[tuple[Any, ...]]:
    """Zips a pool's parallel lists, with None for one that it lacks."""
    lengths = {field: len(row[field]) for field in fields if row.get(field) is not None}
    if len(set(lengths.values())) > 1 or any(isinstance(row[field], str) for field in lengths):
        raise ValueError(f"expected lists of one length, but their lengths are {lengths}")
    return zip(*(row.get(field) or [None] * lengths[fields[0]] for field in fields), strict=True)


def _pop_finish_reasons(shared: Record, sample_count: int) -> tuple[Record, list[Record]]:
    """Moves a pool's list of finish reasons from its shared fields to each sample's."""
    for name in ("finish_reasons", "finish_reason"):
        if isinstance(shared.get(name), list):
            return _omit(shared, name), [{"finish_reason": reason} for reason in shared[name]]
    return shared, [{}] * sample_count


def _split_first_step(text: str) -> tuple[str, str]:
    """Splits text that holds both the problem and its first step."""
    if not (starts := [match.start() for match in _FIRST_STEP.finditer(text)]):
        raise ValueError("no `Step 1:` marks where the problem ends")
    return text[: starts[-1]].strip(), text[starts[-1] :].strip()


def _convert_prm800k(row: Record, state: SourceState) -> Iterator[Record]:
    if (reason := prm800k.get_drop_reason(row)) and not state.keep_filtered:
        state.skipped[reason] += 1
    else:
        yield from prm800k.convert_raw_row(row)


def _convert_trl(row: Record, _: SourceState) -> Iterator[Record]:
    labels = row["labels"]
    sample = _omit(row, "prompt", "completions", "labels")
    sample |= {"problem": row["prompt"], "steps": row["completions"]}
    if any(isinstance(label, float) and 0 < label < 1 for label in labels):
        sample["soft_ratings"] = [None if label is None else float(label) for label in labels]
    else:
        sample["ratings"] = [None if x is None else 1 if parse_bool(x) else -1 for x in labels]
    yield sample


def _convert_processbench(row: Record, _: SourceState) -> Iterator[Record]:
    if isinstance(row["label"], bool):
        cause = "`label` is true or false, and not the index of the first incorrect step"
        raise AmbiguousRowError(cause, "is_correct")
    label, step_count = int(row["label"]), len(row["steps"])
    if not -1 <= label < step_count:
        raise ValueError(f"`label` is {label}, but there are {step_count} steps")
    verdict = {"is_correct": row["final_answer_correct"]} if "final_answer_correct" in row else {}
    ratings = make_ratings(None if label < 0 else label, step_count)
    yield verdict | {"ratings": ratings} | row | {"label": label}


def _convert_search_and_learn(row: Record, state: SourceState) -> Iterator[Record]:
    per_pool = [field for field in row if field.startswith(("pred", "completion"))]
    shared = _omit(row, "scores", "agg_scores", *per_pool)
    shared, reasons = _pop_finish_reasons(shared, len(row["completions"]))
    for (text, scores), reason in zip(
        _zip_columns(row, "completions", "scores"), reasons, strict=True
    ):
        (sample,) = read_columns(shared | reason | {"steps": text.split("\n\n")}, ["steps"])
        if scores is not None:
            sample["rating_probs"] = [{"-1": 1 - p, "0": 0.0, "1": p} for p in scores]
            sample["prm_score"] = math.prod(scores)
        yield sample


def _convert_qwen(row: Record, _: SourceState) -> Iterator[Record]:
    fields = ("code" if "code" in row else "response", "pred", "score", "pred_score")
    shared = _omit(row, *fields, "response", "report", "question", "answer", "gt")
    shared |= {"problem": row["question"], "ground_truth_answer": row["gt"]}
    shared, reasons = _pop_finish_reasons(shared, len(row[fields[0]]))
    for (text, answer, correct, reward), reason in zip(
        _zip_columns(row, *fields), reasons, strict=True
    ):
        reward = reward[-1] if isinstance(reward, list) else reward
        known = {"answer": answer, "is_correct": correct, "orm_score": reward}
        yield shared | reason | {"text": text} | {k: v for k, v in known.items() if v is not None}


def _list_systems(row: Record) -> list[str]:
    return [name for name, value in row.items() if isinstance(value, dict) and "solution" in value]


def _convert_gsm8k_pool(row: Record, _: SourceState) -> Iterator[Record]:
    for system in _list_systems(row):
        yield {
            "problem": row["question"],
            "ground_truth_answer": extract_answer(row["ground_truth"]),
            "generator": system,
            "steps": row[system]["solution"].split("\n"),
            "answer": extract_answer(row[system]["solution"]),
            "is_correct": row[system].get("is_correct"),
        }


def _convert_math_shepherd(row: Record, _: SourceState) -> Iterator[Record]:
    """`label` is `input` with each tag replaced by a sign, so signs are found by position."""
    *steps, _trailing = row["input"].split(_STEP_TAG)
    ratings, position = [], 0
    for step in steps:
        sign = row["label"][position + len(step) : position + len(step) + 1]
        if not row["label"].startswith(step, position) or sign not in _SIGN_RATINGS:
            raise ValueError(f"`label` is not `input` with + or - in place of each {_STEP_TAG}")
        ratings.append(_SIGN_RATINGS[sign])
        position += len(step) + 1
    problem, steps[0] = _split_first_step(steps[0])
    fields = {"problem": problem, "steps": [step.strip() for step in steps], "ratings": ratings}
    yield _omit(row, "input", "label") | fields


def _has_sign_replies(row: Record) -> bool:
    conversation = row["conversations"]
    replies = list_turns(conversation, "assistant") if is_conversation(conversation) else []
    return bool(replies) and all(reply.strip() in _SIGN_RATINGS for reply in replies)


def _convert_rlhflow(row: Record, _: SourceState) -> Iterator[Record]:
    steps = list_turns(row["conversations"], "user")
    ratings = [
        _SIGN_RATINGS[text.strip()] for text in list_turns(row["conversations"], "assistant")
    ]
    if _FIRST_STEP.search(steps[0]) or not row.get("problem"):
        problem, steps[0] = _split_first_step(steps[0])
    else:
        problem, steps[0] = row["problem"], steps[0].removeprefix(row["problem"]).strip()
    yield _omit(row, "conversations") | {"problem": problem, "steps": steps, "ratings": ratings}


def _convert_prmbench(row: Record, state: SourceState) -> Iterator[Record]:
    steps, errors = row["modified_process"], {int(number) for number in row["error_steps"]}
    if not errors <= set(range(1, len(steps) + 1)):
        state.skipped["with `error_steps` outside their solution"] += 1
        return
    sample = {
        "problem": row["modified_question"],
        "steps": steps,
        "ratings": [-1 if number in errors else 1 for number in range(1, len(steps) + 1)],
        "label": min(errors, default=0) - 1,
    }
    if row.get("ground_truth") is not None:
        sample["ground_truth_answer"] = normalise_reference(row["ground_truth"])
    yield row | sample


def _convert_lm_eval(row: Record, state: SourceState) -> Iterator[Record]:
    state.first_filter = state.first_filter or row.get("filter")
    if row.get("filter") != state.first_filter:
        state.skipped["that repeat samples under another filter"] += 1
        return
    (texts,) = row["resps"]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("`resps` holds log-likelihoods, and no generated text")
    yield from read_columns(row["doc"] | {"text": texts}, ["text"])


def _convert_openai_batch(row: Record, state: SourceState) -> Iterator[Record]:
    if state.problems is None:
        raise ValueError(
            "it has no problem; pass --problems FILE, whose `unique_id` is `custom_id`"
        )
    choices = ((row.get("response") or {}).get("body") or {}).get("choices")
    if not choices:
        state.skipped["of failed requests"] += 1
        return
    problem = get_joined_problem(row["custom_id"], state.problems)
    yield from read_columns(problem | {"text": choices}, ["text"])


def get_joined_problem(unique_id: object, problems: dict[str, Record]) -> Record:
    if str(unique_id) not in problems:
        raise ValueError(f"--problems has no `unique_id` {unique_id!r}")
    problem = problems[str(unique_id)]
    return _omit(problem, "answer", "solution") | {"ground_truth_answer": problem.get("answer")}


def _convert_generic(row: Record, state: SourceState) -> Iterator[Record]:
    if state.problems is not None:
        keys = [row[key] for key in ("unique_id", "custom_id", "id") if row.get(key) is not None]
        if not keys:
            raise AmbiguousRowError("--problems needs an id in each row", "unique_id")
        row = row | get_joined_problem(keys[0], state.problems)
    return read_columns(row, state.explicit_fields)


def _define_format(
    columns: str,
    convert: Callable[[Record, SourceState], Iterator[Record]],
    matches: Callable[[Record], bool] = bool,
) -> RowFormat:
    return RowFormat(frozenset(columns.split()), convert, matches)


# A source has the first of these formats that its first row matches.
ROW_FORMATS = {
    "prm800k": _define_format(
        "question label", _convert_prm800k, lambda row: isinstance(row["question"], dict)
    ),
    "prm800k_stepwise": _define_format(
        "instruction next_response", lambda row, _: prm800k.convert_stepwise_row(row)
    ),
    "trl": _define_format("prompt completions labels", _convert_trl),
    "prmbench": _define_format(
        "modified_question modified_process error_steps",
        _convert_prmbench,
        lambda row: "ratings" not in row,
    ),
    "processbench": _define_format(
        "problem steps label",
        _convert_processbench,
        lambda row: not row.keys() & {"ground_truth_answer", "modified_process"},
    ),
    "search_and_learn": _define_format(
        "problem completions",
        _convert_search_and_learn,
        lambda row: "text" not in row and all(isinstance(text, str) for text in row["completions"]),
    ),
    "qwen_math": _define_format(
        "question gt",
        _convert_qwen,
        lambda row: isinstance(row.get("code", row.get("response")), list),
    ),
    "gsm8k_pool": _define_format(
        "question ground_truth", _convert_gsm8k_pool, lambda row: bool(_list_systems(row))
    ),
    "math_shepherd": _define_format(
        "input label", _convert_math_shepherd, lambda row: _STEP_TAG in str(row["input"])
    ),
    "rlhflow": _define_format("conversations", _convert_rlhflow, _has_sign_replies),
    "lm_eval": _define_format("doc resps", _convert_lm_eval),
    "openai_batch": _define_format(
        "custom_id",
        _convert_openai_batch,
        lambda row: isinstance(row.get("response") or row.get("error"), dict),
    ),
    "generic": _define_format("", _convert_generic, lambda _: True),
}
