"""The world's pretraining text, which has two kinds of error.

A slip is a random incorrect result, and the text marks every one. A misconception is an incorrect
result that recurs for one fact, and is never marked. A model trained on this text therefore
represents slips, and cannot tell a misconception from a correct step without labels.
"""

import io
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sentencepiece
from scipy.special import expit

from prm.config_schema import ErrorRates
from prm.data.tokenizer import Tokenizer
from prm.world import arithmetic
from prm.world.arithmetic import NUMBERS, PHRASINGS, SEPARATOR, VALID_OPERATIONS, Operation

# `split_steps` strips the space, so no sample carries the mark to a reward model.
SLIP_MARK = " \n"
_SECOND_PHRASING_RATE = 1 / 3


class Fact(NamedTuple):
    """The results that the text gives for one operation on one value."""

    correct_result: int
    misconception: int
    misconception_rate: float
    slips: tuple[int, ...]


def _sample_misconception_rates(
    error_rates: ErrorRates, fact_count: int, rng: np.random.Generator
) -> list[float]:
    """Returns a shuffle of fixed quantiles, so that worlds differ little in difficulty."""
    count = round(error_rates.misconception_fraction * fact_count)
    quantiles = np.array([statistics.NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
    rates = np.zeros(fact_count)
    rates[:count] = expit(
        error_rates.misconception_logit_mean + error_rates.misconception_logit_spread * quantiles
    )
    return rng.permutation(rates).tolist()


class Corpus:
    def __init__(self, error_rates: ErrorRates, rng: np.random.Generator) -> None:
        self.error_rates, self.rng = error_rates, rng
        keys = [(value, operation) for value in NUMBERS for operation in VALID_OPERATIONS[value]]
        rates = _sample_misconception_rates(error_rates, len(keys), rng)
        self.facts: dict[tuple[int, Operation], Fact] = {}
        for (value, operation), rate in zip(keys, rates, strict=True):
            result = operation.compute_result(value)
            incorrect_results = [number for number in NUMBERS if number != result]
            misconception, *slips = rng.choice(incorrect_results, 3, replace=False).tolist()
            self.facts[value, operation] = Fact(result, misconception, rate, tuple(slips))

    def sample_document(self, operation_count: int) -> tuple[str, str]:
        """Returns a problem, and the text of that problem followed by one solution."""
        start = value = int(self.rng.integers(len(NUMBERS)))
        slip_rate = self.error_rates.slip_rate
        operations, solution = [], ""
        for index, draws in enumerate(self.rng.random((operation_count, 4)).tolist()):
            operation_draw, slip_draw, result_draw, phrasing_draw = draws
            choices = VALID_OPERATIONS[value]
            operation = choices[int(operation_draw * len(choices))]
            fact = self.facts[value, operation]
            is_slip = slip_draw < slip_rate
            if is_slip:
                result = fact.slips[int(result_draw * len(fact.slips))]
                slip_rate = self.error_rates.repeat_slip_rate
            elif result_draw < fact.misconception_rate:
                result = fact.misconception
            else:
                result = fact.correct_result
            phrasing = PHRASINGS[1] if phrasing_draw < _SECOND_PHRASING_RATE else PHRASINGS[0]
            solution += operation.format_step(value, result, phrasing)
            if index == operation_count - 1:
                solution += arithmetic.format_answer(result)
            solution += SLIP_MARK if is_slip else SEPARATOR
            operations.append(operation)
            value = result
        problem = arithmetic.format_problem(start, operations)
        return problem, problem + SEPARATOR + solution

    def list_pieces(self) -> Iterator[str]:
        """A whole step is one token, which makes the world learnable in seconds."""
        yield from (SEPARATOR, SLIP_MARK)
        yield from (operation.format_instruction() for operation in arithmetic.OPERATIONS)
        for value in NUMBERS:
            yield from (arithmetic.format_start(value), arithmetic.format_answer(value))
        for (value, operation), fact in self.facts.items():
            misconceptions = [fact.misconception] if fact.misconception_rate else []
            for result in (fact.correct_result, *misconceptions, *fact.slips):
                yield from (operation.format_step(value, result, p) for p in PHRASINGS)


def train_tokenizer(corpus: Corpus, texts: list[str]) -> Tokenizer:
    model, pieces = io.BytesIO(), [piece.replace(" ", "▁") for piece in corpus.list_pieces()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="char",
        user_defined_symbols=pieces,
        vocab_size=len(pieces) + 300,
        hard_vocab_limit=False,
        byte_fallback=True,  # Any other text can still be encoded.
        bos_id=-1,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return Tokenizer({"tokenizer.model": model.getvalue()})
