"""What the fields of a sample mean."""

import collections
import functools
import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prm.data.jsonl import Record, copy_with_fields, format_location
from prm.errors import UserError
from prm.grading import equivalence
from prm.grading.extraction import extract_answer

DEFAULT_SEPARATOR = "\n\n"
_CHARACTERS_PER_SAMPLE = 2048  # On average, in a full batch.
_MAX_PENDING_BATCHES = 8
_INTEGER = re.compile(r"0|-?[1-9]\d*")
_DISPLAY_OPENER = re.compile(r"```|\$\$|(?<!\\)\\\[|\\begin\{([a-zA-Z]{1,20}\*?)\}")


def require_field(record: Record, field: str) -> Any:
    if record.get(field) is None:
        raise UserError(
            f"{format_location(record)}: `{field}` is missing. The columns are"
            f" {', '.join(record):.300};"
            f" pass --field {field}=COLUMN"
        )
    return record[field]


def get_problem_id(record: Record) -> str:
    """Rows with one id are samples of one problem. Without `unique_id`, the id is the text."""
    unique_id = record.get("unique_id")
    if unique_id not in (None, ""):
        return str(unique_id)
    return require_field(record, "problem").replace("\xa0", " ").replace("\r\n", "\n").strip()


@functools.lru_cache(maxsize=2**14)
def fingerprint_problem(problem: str) -> str:
    """Recognises a problem in another file, whatever its spacing, case or maths delimiters."""
    text = unicodedata.normalize("NFKC", problem).casefold()
    text = re.sub(r"\s+|\$|\\[()\[\]]", "", text)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def find_shared_problems(records: Iterable[Record], others: Iterable[Record]) -> list[Record]:
    """Returns the `records` whose problem also occurs in `others`."""
    if not (records := [record for record in records if record.get("problem")]):
        return []
    known = {fingerprint_problem(other["problem"]) for other in others if other.get("problem")}
    return [record for record in records if fingerprint_problem(record["problem"]) in known]


def pair_with_problem_ids(records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    """Pairs each row with its problem's id. Refuses an id with two problems, and a missing id."""
    first_rows: dict[str, tuple[str, str]] = {}  # By id: the problem, and its location.
    locations: dict[tuple[str, bool], str] = {}  # By problem, and by whether it has a `unique_id`.
    for record in records:
        key, problem = get_problem_id(record), record.get("problem")
        known_problem, location = first_rows.get(key, ("", ""))
        if problem and not known_problem:
            first_rows[key] = problem, format_location(record)
            has_id = record.get("unique_id") not in (None, "")
            text = " ".join(problem.split())
            locations[text, has_id] = format_location(record)
            if other := locations.get((text, not has_id)):
                raise UserError(
                    f"{format_location(record)}: this problem is also at {other}, and only"
                    " one of the two"
                    " rows has a `unique_id`; give every row one, or pass --field unique_id="
                )
        elif problem and problem != known_problem and problem.split() != known_problem.split():
            raise UserError(
                f"{format_location(record)}: id {key!r} is another problem at {location}"
            )
        yield key, record


def count_characters(sample: Record) -> int:
    """The size of a sample's problem and solution."""
    steps = sample.get("steps") or [sample.get("text") or ""]
    return len(sample.get("problem") or "") + sum(map(len, steps))


def batch_samples(samples: Iterable[Record], max_count: int) -> Iterator[list[Record]]:
    """Yields batches of at most `max_count` samples, and fewer where they are long."""
    batch: list[Record] = []
    character_count = 0
    for sample in samples:
        batch.append(sample)
        character_count += count_characters(sample)
        if len(batch) == max_count or character_count >= max_count * _CHARACTERS_PER_SAMPLE:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def group_by_problem(records: Iterable[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for key, record in pair_with_problem_ids(records):
        groups.setdefault(key, []).append(record)
    return groups


def _find_display_spans(text: str) -> Iterator[tuple[int, int]]:
    at = 0
    unclosed: set[str] = set()
    while len(unclosed) < 16 and (opener := _DISPLAY_OPENER.search(text, at)):
        closer = {"```": "```", "$$": "$$", "\\[": "\\]"}.get(opener[0], f"\\end{{{opener[1]}}}")
        end = -1 if closer in unclosed else text.find(closer, opener.end())
        if end < 0:
            unclosed.add(closer)
            at = opener.end()
        else:
            at = end + len(closer)
            yield opener.start(), at


def split_steps(text: str, separator: str = DEFAULT_SEPARATOR) -> list[str]:
    """Cuts at the separator, but not in display maths or code, or around `# Answer`."""
    text = text.replace("\r\n", "\n")
    answer_at = text.find("# Answer")
    cuttable = text if answer_at < 0 else text[:answer_at].rstrip("#").rstrip()
    steps, start, at = [], 0, 0
    for span_start, span_end in [*_find_display_spans(cuttable), (len(cuttable), 0)]:
        while (cut := cuttable.find(separator, at, span_start)) >= 0:
            steps.append(text[start:cut])
            start = at = cut + len(separator)
        at = span_end
    steps.append(text[start:])
    return [step.strip() for step in steps if step.strip()]


def get_steps(sample: Record, separator: str = DEFAULT_SEPARATOR) -> list[str]:
    if sample.get("steps") is not None:
        return sample["steps"]
    if sample.get("text") is None:
        raise UserError(
            f"{format_location(sample)}: the solution is missing. The columns are"
            f" {', '.join(sample):.300};"
            " pass --field text=COLUMN or --field steps=COLUMN"
        )
    # A marker such as <extra_0> ends steps for the model, but nobody's text contains it.
    return split_steps(sample["text"], separator if separator.isspace() else DEFAULT_SEPARATOR)


def get_solution_text(sample: Record) -> str:
    if sample.get("steps") is None and sample.get("text") is not None:
        return sample["text"]
    return DEFAULT_SEPARATOR.join(get_steps(sample))


def has_solution(sample: Record) -> bool:
    return sample.get("steps") is not None or sample.get("text") is not None


def format_answer(value: Any) -> str | None:
    """An answer field as text. Null and blank mean none, and 0 is an answer."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return str(value).strip() or None


def is_cut_off(sample: Record) -> bool:
    return sample.get("finish_reason") == "length"


def get_final_answer(sample: Record) -> str | None:
    if is_cut_off(sample):
        return None
    if "answer" in sample:
        return format_answer(sample["answer"])
    return extract_answer(get_solution_text(sample)) if has_solution(sample) else None


def is_finished(sample: Record) -> bool:
    """A row that has a verdict and no `answer` field was graded elsewhere, so it had an answer."""
    if "answer" not in sample and sample.get("is_correct") is not None:
        return not is_cut_off(sample)
    return get_final_answer(sample) is not None


def list_labelled_steps(
    sample: Record, neutral_label: str = "positive", after_first_error: bool = False
) -> list[tuple[int, int]]:
    """(step index, rating) for the labels that train a PRM; by default, up to the first -1."""
    labels = []
    for index, rating in enumerate(sample.get("ratings") or ()):
        if rating == 0 and neutral_label == "negative":
            rating = -1
        if rating is not None:
            labels.append((index, rating))
        if rating == -1 and not after_first_error:
            break
    return labels


def has_ratings(sample: Record) -> bool:
    ratings = [*(sample.get("ratings") or ()), *(sample.get("soft_ratings") or ())]
    return any(rating is not None for rating in ratings)


def replace_ratings(
    sample: Record, ratings: list[int | None], soft_ratings: list[float | None] | None = None
) -> Record:
    """Sets new ratings. The earliest that they replace are kept, as `previous_FIELD`."""
    changes: Record = {}
    for field, values in (("ratings", ratings), ("soft_ratings", soft_ratings)):
        previous = sample.get(field)
        if previous != values:
            changes[field] = values
            if any(value is not None for value in previous or ()):
                changes[f"previous_{field}"] = sample.get(f"previous_{field}") or previous
    return copy_with_fields(sample, **changes)


def mark_seen(sample: Record, model_name: str, is_seen: bool) -> Record:
    """Records in `seen_by` whether a model was trained on the problem, and leaves other models'."""
    if not (is_seen or sample.get("seen_in_training")):
        return sample
    names = set(sample.get("seen_by") or ())
    if sample.get("seen_in_training") and not names:  # Any model that scored it may have.
        names = {f.removesuffix("_score") for f in sample if f.endswith("_score")} or {"unknown"}
    names = names | {model_name} if is_seen else names - {model_name}
    return copy_with_fields(sample, seen_in_training=bool(names), seen_by=sorted(names))


def make_ratings(first_error: int | None, steps: int) -> list[int | None]:
    """Ratings for a solution whose first wrong step is known."""
    if first_error is None:
        return [1] * steps
    return [*[1] * first_error, -1, *[None] * (steps - first_error - 1)]


def grade(samples: Iterable[Record], *, only_missing: bool = False) -> Iterator[Record]:
    """Sets `answer` where it is absent, and `is_correct`.

    With `only_missing`, stored verdicts stay. Otherwise one that changes is kept as
    `previous_is_correct`, and one for a solution in which no answer is found stays.
    """
    from prm.data.formats import parse_samples  # That module imports this one.

    # While the algebra of one batch is done, later ones are read.
    pending: collections.deque[tuple[Iterator[Record], list[Any]]] = collections.deque()
    try:
        for batch in itertools.chain(batch_samples(parse_samples(samples), 1024), [[]]):
            pairs = [_get_pair_to_grade(sample, only_missing) for sample in batch]
            texts = (text for pair in set(pairs) if pair and pair[0] != pair[1] for text in pair)
            pending.append((_apply_verdicts(batch, pairs), equivalence.parse_ahead(texts)))
            while pending:
                rows, parsing = pending[0]
                can_read_on = batch and len(pending) < _MAX_PENDING_BATCHES
                if can_read_on and not all(future.done() for future in parsing):
                    break
                equivalence.wait_for_parsing(parsing)
                yield from rows
                pending.popleft()
    finally:
        for future in (future for _, parsing in pending for future in parsing):
            future.cancel()


def _apply_verdicts(
    samples: Sequence[Record], pairs: list[tuple[str, str | None] | None]
) -> Iterator[Record]:
    verdicts = {
        p: p[1] is not None and equivalence.is_equivalent(p[0], p[1]) for p in set(pairs) if p
    }
    for sample, pair in zip(samples, pairs, strict=True):
        if pair:
            fields = {"answer": sample.get("answer", pair[1]), "is_correct": verdicts[pair]}
            if sample.get("is_correct") not in (None, verdicts[pair]):
                fields["previous_is_correct"] = sample["is_correct"]
            sample = copy_with_fields(sample, **fields)
        yield sample


def _check_stored_verdict(sample: Record) -> None:
    """Refuses a verdict that no grader of maths could give. Graders may differ on anything else."""
    answer, reference = sample.get("answer"), sample.get("ground_truth_answer")
    if answer is None or reference is None or (answer == reference) == sample["is_correct"]:
        return
    answer, reference = format_answer(answer) or "", format_answer(reference) or ""
    if sample["is_correct"]:
        is_stale = answer != reference and all(map(_INTEGER.fullmatch, (answer, reference)))
    else:
        is_stale = bool(answer) and not is_cut_off(sample)
    if is_stale and not sample.get("graded_by"):
        raise UserError(
            f"{format_location(sample)}: `is_correct` contradicts the answer {answer!r:.30}"
            " and the reference"
            f" {reference!r:.30}; run `prm grade`, or name your own grader in a field `graded_by`"
        )


def _check_answer_is_prediction(sample: Record, reference: str) -> None:
    """Refuses an `answer` that is the problem's own, left beside a model's text."""
    found = extract_answer(get_solution_text(sample)) if has_solution(sample) else None
    if found not in (None, reference) and not equivalence.is_equivalent(reference, found):
        raise UserError(
            f"{format_location(sample)}: `answer` equals the reference, but the solution answers"
            f" {found!r:.30}; pass --field answer= to take answers from the text"
        )


def _get_pair_to_grade(sample: Record, only_missing: bool) -> tuple[str, str | None] | None:
    """Returns the reference and the answer, or None if the stored verdict stays."""
    has_verdict = sample.get("is_correct") is not None
    if has_verdict and only_missing:
        _check_stored_verdict(sample)
        return None
    if "answer" not in sample and not has_solution(sample):
        raise UserError(
            f"{format_location(sample)}: nothing to grade. The columns are"
            f" {', '.join(sample):.300};"
            " pass --field text=COLUMN"
        )
    if sample.get("ground_truth_answer") is None:
        raise UserError(
            f"{format_location(sample)}: `ground_truth_answer` is missing. The columns are"
            f" {', '.join(sample):.300}; pass --field ground_truth_answer=COLUMN, and"
            " --field text=COLUMN if there is no solution"
        )
    # MATH has two problems with a blank reference, which no answer matches.
    reference, answer = format_answer(sample["ground_truth_answer"]) or "", get_final_answer(sample)
    if has_verdict and answer is None and "answer" not in sample and not is_cut_off(sample):
        return None
    if not has_verdict and answer == reference and "answer" in sample:
        _check_answer_is_prediction(sample, reference)
    return reference, answer
