import numpy as np
import pytest

from prm.config_schema import ErrorRates
from prm.data.records import split_steps
from prm.world import arithmetic
from prm.world.corpus import SLIP_MARK, Corpus


def rate_steps(problem, steps):
    (sample,) = arithmetic.check_steps([{"problem": problem, "steps": steps}])
    return sample["ratings"]


@pytest.mark.parametrize(
    "steps, expected",
    [
        (["7+5=12", "12-2=10 #### 10"], [1, 1]),
        (["7+5 is 12", "12-2 is 10 #### 10"], [1, 1]),
        (["7+5=11", "11-2=9 #### 9"], [-1, None]),
        (["7+5=12", "12-2=10 #### 9"], [1, -1]),
        (["7+5=12"], [-1]),
    ],
)
def test_the_checker_finds_the_first_incorrect_step(steps, expected):
    assert rate_steps("Start with 7. Add 5. Subtract 2.", steps) == expected


@pytest.mark.parametrize("seed", range(3))
def test_slips_are_marked_and_misconceptions_are_not(seed):
    def sample_documents(**error_rates):
        corpus = Corpus(ErrorRates(**error_rates), np.random.default_rng(seed))
        for problem, text in (corpus.sample_document(4) for _ in range(200)):
            steps = split_steps(text, arithmetic.SEPARATOR)[1:]
            yield SLIP_MARK in text, -1 in rate_steps(problem, steps)

    assert set(sample_documents(misconception_fraction=0)) == {(True, True), (False, False)}
    assert set(sample_documents(slip_rate=0)) == {(False, True), (False, False)}
