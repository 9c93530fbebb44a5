import json

import pytest
from support import assert_usage_error, make_solutions, run_command, write_jsonl

from prm.analysis.selection import RULES, select
from prm.errors import UserError


def sample(name, correct, score=0.5, steps=None, problem="p"):
    steps = steps or [f"step {name}"]
    probs = [{"1": score ** (1 / len(steps)), "-1": 1 - score ** (1 / len(steps))}] * len(steps)
    return {"problem": problem, "name": name, "steps": steps, "answer": "1", "is_correct": correct,
            "prm_score": score, "rating_probs": probs}  # fmt: skip


def names(rows):
    return [row["name"] for row in rows]


def test_the_papers_rule_takes_four_fifths_wrong_and_fills_by_score(tmp_path):
    rows = [sample(i, correct=i >= 10, score=i / 20) for i in range(20)]
    extras = [rows[9], sample("unfinished", False, 0.99) | {"answer": None}]
    status, out, err = run_command("select", write_jsonl(tmp_path / "s", rows + extras), "-n", 5)
    assert status == 0 and "80% have wrong answers" in err
    assert names(map(json.loads, out.splitlines())) == [6, 7, 8, 9, 19]
    assert names(select(rows[8:], 5)) == [8, 9, 17, 18, 19]
    assert names(select(rows, 5, incorrect_fraction=0.4)) == [8, 9, 17, 18, 19]
    assert (
        "20% have wrong"
        in run_command("select", tmp_path / "s", "-n5", "--incorrect-fraction=.2")[2]
    )
    assert names(select(rows[:3], 5)) == [0, 1, 2]
    assert "prm_score" in assert_usage_error(
        "select", write_jsonl(tmp_path / "s", make_solutions(3)), "-n", 1
    )


def test_ties_are_broken_by_seed():
    rows = [sample(i, False) for i in range(30)]
    assert select(rows, 5, seed=1) == select(rows, 5, seed=1) != select(rows, 5, seed=2)


def test_uniform_keeps_repeats_and_distinct_does_not():
    rows = [sample(i, True, steps=["same"]) for i in range(5)] + [sample(5, True)]
    assert len(select(rows, 4, "uniform")) == 4 and len(select(rows, 4, "distinct")) == 2


@pytest.mark.parametrize("rule", sorted(set(RULES) - {"uniform"}))
def test_three_rounds_never_buy_a_sample_twice(rule):
    rows = [sample(i, i % 3 == 0, (i + 1) / 30, problem=f"p{i % 2}") for i in range(24)]
    bought = []
    for _ in range(3):
        bought += [row | {"ratings": [1]} for row in select(rows, 3, rule, labelled=bought)]
    assert len(set(names(bought))) == 18


def reworded_pool():
    """No two solutions are worded alike. `error` is where each leaves the right path."""
    rows = []
    for i, error in enumerate([None] * 6 + [0] * 8 + [1] * 3 + [2] * 3):
        results = [n + (error is not None and k >= error) for k, n in enumerate((12, 24, 15))]
        steps = [f"{'Well, ' * i}that makes {result}" for result in results]
        rows.append(sample(error, error is None, 0.9 if error == 0 else 0.5, steps))
    return rows


def test_better_rules_spread_over_mistakes_without_needing_equal_words():
    assert names(select(reworded_pool(), 4, "convincing")) == [0, 0, 0, 0]
    assert names(select(reworded_pool(), 4, "departures")) == [None, 0, 1, 2]
    assert set(names(select(reworded_pool(), 3, "coverage"))) == {1, 2}  # They teach most.


def test_an_orm_ranks_only_a_file_that_has_no_prm_scores():
    rows = [
        {"problem": "p", "steps": [str(i)], "is_correct": True, "orm_score": i} for i in range(3)
    ]
    assert select(rows, 1) == rows[2:]
    with pytest.raises(UserError, match="no `prm_score`"):
        select([*rows, rows[0] | {"prm_score": 0.5}], 1)
