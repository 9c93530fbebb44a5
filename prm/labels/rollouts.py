"""Labels from rollouts: a step is good if the generator can still reach the answer from it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from prm.data.formats import parse_samples
from prm.data.jsonl import Record, copy_with_fields
from prm.data.records import (
    get_steps,
    grade,
    has_ratings,
    is_cut_off,
    replace_ratings,
    require_field,
    split_steps,
)
from prm.errors import UserError
from prm.grading.extraction import extract_answer
from prm.inference.sample import Completion, Prefix, generate_completions
from prm.inference.sampling_params import Sampling
from prm.models.model import Model
from prm.progress import log_message

Grader = Callable[[Iterable[Record]], Iterable[Record]]
# For (sample, step count) pairs: the fraction of finished rollouts that are correct, or None.
SuccessEstimator = Callable[[Sequence[tuple[Record, int]]], list[float | None]]
StepValues = list[float | None]  # For each step: above 0 if it is good, or None if unknown.
_SAMPLES_PER_BATCH = 4096


class _Rollouts:
    """Completes each distinct prefix once, however many solutions share it."""

    def __init__(
        self, generator: Model, k: int, seed: int, settings: Sampling, grader: Grader
    ) -> None:
        self.generator, self.k, self.seed = generator, k, seed
        self.settings, self.grader = settings, grader
        self.success_rates: dict[tuple[str, ...], float | None] = {}
        self.rollout_count = self.cut_off_count = 0

    def _compute_success_rate(
        self, sample: Record, steps: Sequence[str], completions: Sequence[Completion]
    ) -> float | None:
        """A rollout that was cut off is no evidence, so it is in neither count."""
        separator = self.generator.spec.layout.separator
        texts = [separator.join([*steps, c.text]) for c in completions if c.finished]
        self.rollout_count += len(completions)
        self.cut_off_count += len(completions) - len(texts)
        # A user's grader may read any field, except those that describe the sample's own steps.
        shared = {k: v for k, v in sample.items() if not k.endswith(("ratings", "rating_probs"))}
        shared |= {"text": None, "finish_reason": "stop", "is_correct": None}
        distinct = sorted(set(texts))
        rows = (
            copy_with_fields(
                shared, steps=split_steps(text, separator), answer=extract_answer(text)
            )
            for text in distinct
        )
        verdicts = {
            t: row["is_correct"] for t, row in zip(distinct, self.grader(rows), strict=True)
        }
        return sum(verdicts[text] for text in texts) / len(texts) if texts else None

    def estimate_success(self, queries: Sequence[tuple[Record, int]]) -> list[float | None]:
        keys = [(sample["problem"], *sample["steps"][:count]) for sample, count in queries]
        new_prefixes = {
            key: sample
            for key, (sample, _) in zip(keys, queries, strict=True)
            if key not in self.success_rates
        }
        prefixes = [Prefix(sample, key[1:]) for key, sample in new_prefixes.items()]
        results = generate_completions(self.generator, prefixes, self.k, self.seed, self.settings)
        for (key, sample), completions in zip(new_prefixes.items(), results, strict=True):
            sample["rollout_tokens"] += sum(completion.tokens for completion in completions)
            self.success_rates[key] = self._compute_success_rate(sample, key[1:], completions)
        return [self.success_rates[key] for key in keys]


def _get_outcome(sample: Record) -> float | None:
    """The last step's value. A solution that was cut off has no outcome."""
    return None if is_cut_off(sample) else float(sample["is_correct"])


def _search_every_step(
    estimate_success: SuccessEstimator, samples: list[Record], stop_at_error: bool = True
) -> list[StepValues]:
    """Math-Shepherd's labels: rolls out from each step in turn."""
    values: list[StepValues] = [[None] * len(sample["steps"]) for sample in samples]
    pending = [index for index, sample in enumerate(samples) if sample["steps"]]
    for step in itertools.count():
        for index in pending:
            if step == len(values[index]) - 1:
                values[index][step] = _get_outcome(samples[index])
        if not (pending := [index for index in pending if step < len(values[index]) - 1]):
            break
        rates = estimate_success([(samples[index], step + 1) for index in pending])
        for index, rate in zip(pending, rates, strict=True):
            values[index][step] = rate
        if stop_at_error:
            pending = [index for index in pending if values[index][step]]
    return values


def _search_by_bisection(
    estimate_success: SuccessEstimator, samples: list[Record]
) -> list[StepValues]:
    """OmegaPRM's search. A correct solution is itself a rollout of all its steps."""
    values: list[StepValues] = [[1.0] * len(sample["steps"]) for sample in samples]
    # The first incorrect step, or the first that rollouts cannot judge, is within these bounds.
    bounds = {}
    for index, sample in enumerate(samples):
        if sample["steps"] and not sample["is_correct"]:
            bounds[index] = 0, len(sample["steps"]) - 1
            values[index][-1] = _get_outcome(sample)
    while middles := {i: (low + high) // 2 for i, (low, high) in bounds.items() if low < high}:
        rates = estimate_success([(samples[i], middle + 1) for i, middle in middles.items()])
        for (index, middle), rate in zip(middles.items(), rates, strict=True):
            low, high = bounds[index]
            bounds[index] = (middle + 1, high) if rate else (low, middle)
            values[index][middle] = rate
    return values


SEARCHES: dict[str, Callable[[SuccessEstimator, list[Record]], list[StepValues]]] = {
    "all": _search_every_step,
    "binary": _search_by_bisection,
}


def convert_to_ratings(values: StepValues) -> list[int | None]:
    """Rates the steps up to the first that is incorrect or unknown."""
    ratings: list[int | None] = [None] * len(values)
    for index, value in enumerate(values):
        if value is not None:
            ratings[index] = 1 if value else -1
        if not value:
            break
    return ratings


def label_by_rollouts(
    generator: Model,
    samples: Iterable[Record],
    k: int = 8,
    search: str = "all",
    seed: int = 0,
    settings: Sampling = Sampling(),
    grader: Grader = functools.partial(grade, only_missing=True),
    soft: bool = False,
    relabel: bool = False,
) -> Iterator[Record]:
    """Sets `ratings`, and `rollout_tokens`: the tokens that were first needed for this sample.

    `soft` also sets `soft_ratings`. A sample that has ratings keeps them, unless `relabel`.
    """
    if search not in SEARCHES:
        raise UserError(f"search is {search!r}; choose from {', '.join(SEARCHES)}")
    if soft and search != "all":
        raise UserError(
            f"soft labels need rollouts from every step, so search=all and not {search}"
        )
    search_steps = SEARCHES[search]
    if soft:
        search_steps = functools.partial(_search_every_step, stop_at_error=False)
    separator = generator.spec.layout.separator
    graded = grader(parse_samples(samples))
    for batch in itertools.batched(graded, _SAMPLES_PER_BATCH, strict=False):
        rows = {}
        for index, sample in enumerate(batch):
            if relabel or not has_ratings(sample):
                require_field(sample, "problem")
                require_field(sample, "ground_truth_answer")
                rows[index] = copy_with_fields(
                    sample, steps=get_steps(sample, separator), rollout_tokens=0
                )
        rollouts = _Rollouts(generator, k, seed, settings, grader)
        all_values = search_steps(rollouts.estimate_success, list(rows.values()))
        for (index, row), values in zip(list(rows.items()), all_values, strict=True):
            rows[index] = replace_ratings(row, convert_to_ratings(values), values if soft else None)
        if rollouts.cut_off_count:
            log_message(
                f"{rollouts.cut_off_count} of {rollouts.rollout_count} rollouts were cut off at"
                f" max_tokens={settings.max_tokens}; a step with no finished rollout is unrated"
            )
        yield from (rows.get(index, sample) for index, sample in enumerate(batch))


def step_proposer(
    generator: Model, seed: int, settings: Sampling
) -> Callable[[Record, list[str], int], list[str]]:
    """Candidate next steps, for people to rate."""
    separator = generator.spec.layout.separator
    settings = dataclasses.replace(settings, max_tokens=min(settings.max_tokens, 256))

    def propose(problem: Record, steps: list[str], k: int) -> list[str]:
        endings = next(generate_completions(generator, [Prefix(problem, steps)], k, seed, settings))
        following = [(split_steps(e.text, separator), e.finished) for e in endings]
        # The only step of a cut-off ending may be half written.
        return list(dict.fromkeys(s[0] for s, finished in following if len(s) > (not finished)))

    return propose
