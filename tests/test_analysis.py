import collections
import itertools
import math
import random

import numpy as np
import pytest
from support import assert_usage_error, get_output, get_report, write_jsonl

from prm.analysis.efficiency import Point, efficiency, get_paper_points, read_points
from prm.analysis.evaluate import evaluate
from prm.analysis.labels_needed import compute_labels_needed, summarise_estimate
from prm.analysis.processbench import step_auc
from prm.analysis.ranking import compute_best_of_n, compute_vote_accuracy
from prm.errors import UserError


@pytest.mark.parametrize("seed", range(10))
def test_closed_forms_equal_enumeration(seed):
    rng, ns = np.random.default_rng(seed), range(1, 8)
    scores, classes = rng.integers(1, 5, size=7), rng.integers(4, size=7)
    correct = classes == 1

    def elected(subset):
        totals = collections.Counter()
        for i in subset:
            totals[classes[i]] += scores[i] * (classes[i] > 0)
        return np.mean([c == 1 for c in totals if totals[c] == max(totals.values())])

    def best(subset):
        return np.mean([correct[i] for i in subset if scores[i] == scores[list(subset)].max()])

    subsets = [list(itertools.combinations(range(7), n)) for n in ns]
    assert compute_best_of_n(scores, correct, ns) == pytest.approx(
        [np.mean([*map(best, s)]) for s in subsets]
    )
    voted = compute_vote_accuracy(classes, correct, {"w": scores}, ns, seed)["w"]
    assert voted == pytest.approx([np.mean([*map(elected, s)]) for s in subsets], abs=0.03)


def test_the_papers_pool_size_does_not_overflow():
    assert compute_best_of_n(np.arange(1860), np.arange(1860) == 1859, [500]) == pytest.approx(
        [500 / 1860]
    )


def pool(*samples, reference="3/4", problem="p"):
    return [
        {"problem": problem, "ground_truth_answer": reference, "answer": a, "prm_score": s}
        for a, s in samples
    ]


def at_full(rows, **options):
    return {name: values[-1] for name, values in evaluate(rows, **options)["accuracy"].items()}


def test_votes_go_to_equivalent_answers_and_never_to_missing_ones():
    spellings = [(a, 0.5) for a in ("0.75", r"\frac34", "3/4", "2", "2")] + [(None, 0.9)] * 4
    assert at_full(pool(*spellings)) == pytest.approx(
        {"prm": 0.6, "majority": 1, "prm_weighted": 1, "oracle": 1}
    )
    assert at_full(pool(*[(a, 0.5) for a in "AAAB"], reference="A"))["majority"] == 1


def test_results_do_not_depend_on_order_even_with_ties():
    rows = pool(("3/4", 0.2), ("1", 0.3), ("3/4", 0.4), ("1", 0.1)) + pool(
        *[("1", 0.5)] * 4, problem="q"
    )
    first = evaluate(rows)
    assert first["accuracy"]["majority"][-1] == 0.25
    for seed in range(5):
        assert evaluate(random.Random(seed).sample(rows, len(rows))) == first


def test_unfinished_samples_take_a_slot_and_never_win():
    rows = pool((None, 0.99), ("3/4", 0.6)) + pool((None, 0.9), ("", None), problem="q")
    assert evaluate(rows)["accuracy"]["prm"] == [0.25, 0.5]
    assert evaluate(rows, [1, 4], pool_size=4)["accuracy"]["prm"] == [0.125, 0.5]
    assert evaluate(rows[1:])["n"] == [1] and "differ in size" in evaluate(rows[1:])["note"]


def test_unbounded_rewards_vote_through_a_sigmoid():
    assert at_full(pool(("3/4", -1), ("3/4", 0), ("3/4", 0), ("1", 30)))["prm_weighted"] == 1


def stepwise(answer, *steps):
    probs = [{"1": good, "0": neutral, "-1": 1 - good - neutral} for good, neutral in steps]
    return {"problem": "p", "ground_truth_answer": "1", "answer": answer, "rating_probs": probs}


def test_table_4_rules():
    rows = [stepwise("1", (0.3, 0.5), (0.3, 0.5)), stepwise("2", (1, 0), (0.7, 0))]
    rules = evaluate(rows, [2], table4=True)["scoring_rules"]["accuracy"]
    assert [name for name, (solved,) in rules.items() if solved] == ["min, neutral is positive"]
    assert [at_full(rows, reduce=r)["prm"] for r in ("product", "min", "last")] == [0, 1, 1]
    assert at_full(rows, reduce="min", neutral="negative")["prm"] == 0


def test_table_4_reads_a_named_models_steps():
    rows = [stepwise("1", (0.9, 0)), stepwise("2", (0.1, 0))]
    named = [row | {"rating_probs": None, "a_rating_probs": row["rating_probs"]} for row in rows]
    assert (
        evaluate(named, table4=True)["scoring_rules"]
        == evaluate(rows, table4=True)["scoring_rules"]
    )


def test_products_that_underflow_or_round_to_one_still_rank():
    assert (
        at_full([stepwise("1", *[(0.011, 0)] * 400), stepwise("2", *[(0.01, 0)] * 400)])["prm"] == 1
    )
    sure = [
        stepwise(a) | {"rating_probs": [{"1": 1.0, "-1": p}], "prm_score": 1.0}
        for a, p in [("1", 1e-30), ("2", 1e-20)]
    ]
    assert at_full(sure)["prm"] == 1


def test_a_right_answer_by_a_wrong_step_is_reported():
    rows = [
        row | {"ratings": [r]}
        for row, r in zip(pool(("3/4", 0.9), ("3/4", 0.1)), (-1, 1), strict=True)
    ]
    assert evaluate(rows)["all_steps_right"]["accuracy"]["prm"] == [0.5, 0]


def test_groups_paired_differences_and_plots(tmp_path):
    rows = [
        {
            "unique_id": i,
            "subject": f"$s{i % 2}",
            "is_correct": k < i % 5,
            "a_score": -k,
            "b_score": -k if i else k,
        }
        for i in range(40)
        for k in range(4)
    ]
    path = write_jsonl(tmp_path / "s.jsonl", rows)
    result = get_report("eval", path, "--by", "difficulty", "--compare", "a,b", "--n", "1,4")
    assert [g["accuracy"]["a"][0] for g in result["by"].values()] == [1, 0.75, 0.5, 0.25, 0]
    assert result["difference"]["interval"]["a - b"] == [[0, 0], [0, 0]]
    low, high = result["interval"]["a"][1]
    assert high - low == pytest.approx(2 * 1.96 * math.sqrt(0.8 * 0.2 / 40), abs=0.03)
    assert "$s1: 20 problems" in get_output(
        "eval", path, "--by", "subject", "--plot", tmp_path / "a/3.png"
    )
    assert (tmp_path / "a/3.png").read_bytes().startswith(b"\x89PNG")


def test_eval_refuses_what_it_cannot_answer(tmp_path):
    path = tmp_path / "s.jsonl"
    assert "s.jsonl:2: no `prm_score`" in assert_usage_error(
        "eval", write_jsonl(path, pool(("1", 0.5), ("2", None)))
    )
    assert "from 1 to 1" in assert_usage_error(
        "eval", write_jsonl(path, pool(("1", 0.5))), "--n", "2"
    )
    assert "step scores" in assert_usage_error("eval", path, "--reduce", "min")
    twins = [row | {"unique_id": 7} for row in pool(("1", 0.5)) + pool(("1", 0.5), problem="q")]
    assert "s.jsonl:2: id '7' is another problem" in assert_usage_error(
        "eval", write_jsonl(path, twins)
    )


def test_the_papers_points_give_its_multiplier():
    fit = get_report("efficiency", "paper")
    assert (round(fit["multiplier"], 2), round(fit["slope"], 3), round(fit["slope_ratio"], 2)) == (
        2.58,
        4.196,
        0.9,
    )
    assert fit["interval"][0] < 2.58 < fit["interval"][1]


def lines(rng, slope, sizes=(1, 2, 5, 10, 20), noise=0.01):
    return [
        Point(series, n, str(seed), 0.4 + slope * math.log10(n * gain) + rng.normal(0, noise))
        for series, gain in [("process", 1), ("process_active", 3)]
        for n in sizes
        for seed in range(3)
    ]


def test_intervals_cover_a_known_multiplier_and_flat_data_has_none():
    rng = np.random.default_rng(0)
    covered = [
        low < 3 < high
        for low, high in (efficiency(lines(rng, 0.1))["interval"] for _ in range(300))
    ]
    assert 0.91 < np.mean(covered) < 0.99
    assert efficiency(lines(rng, 0.1, noise=0))["multiplier"] == pytest.approx(3)
    for points in (lines(rng, 0, noise=0), lines(rng, -0.1), lines(rng, 0.1, (1, 2))):
        assert efficiency(points)["multiplier"] is None and efficiency(points)["reason"]


def test_points_as_a_spreadsheet_saves_them(tmp_path):
    cells = [f"{p.accuracy}%;{p.series};{p.samples};".replace(".", ",") for p in get_paper_points()]
    path = tmp_path / "points.csv"
    path.write_text(
        "\r\n".join(["Figure 4", "Accuracy; Series ;samples;", *cells, ";;;"]), "utf-8-sig"
    )
    assert efficiency(read_points(path))["multiplier"] == pytest.approx(
        efficiency(get_paper_points())["multiplier"]
    )
    path.write_text("series,samples,accuracy\nprocess,1,0.5\nprocess,0,0.5\n")
    with pytest.raises(UserError, match=r"points\.csv:3: samples"):
        read_points(path)


def test_labels_needed_interpolates_and_admits_failure():
    curves = np.array([[0.4, 0.6, 0.8], [0.9, 0.9, 0.9], [0.1, 0.2, 0.3]])
    needed = compute_labels_needed([1, 4, 16], curves, np.full(3, 0.7))
    assert needed.tolist() == pytest.approx([8, 1, math.inf])
    assert summarise_estimate(needed) == {"value": pytest.approx(8), "interval": [1, None]}


def judged(problem, label, *negative):
    probs = [{"-1": p, "0": 0, "1": 1 - p} for p in negative]
    return {
        "problem": problem,
        "steps": ["\x1b[2Js"] * len(probs),
        "label": label,
        "rating_probs": probs,
    }


def test_processbench_and_show(tmp_path):
    rows = [judged("a", 1, 0.1, 0.9), judged("b", 1, 0.9, 0.9), judged("c", -1, 0.4, 0.1)]
    one, two = (
        write_jsonl(tmp_path / "one.jsonl", rows),
        write_jsonl(tmp_path / "two.jsonl", rows[::2]),
    )
    result = get_report("processbench", one, two)
    assert result["parts"]["one"]["f1"] == pytest.approx(2 / 3) and result["f1"] == pytest.approx(
        5 / 6
    )
    assert "seen in training" in assert_usage_error(
        "processbench", write_jsonl(two, [rows[0] | {"seen_in_training": True}])
    )
    shown = get_output("show", one, "--color", "always")
    assert "\x1b[32m  0.90" in shown and "\x1b[31m  0.10" in shown and "\x1b[2J" not in shown


def test_auc_equals_counting_pairs():
    rng = np.random.default_rng(0)
    steps = [(int(rng.integers(-1, 2)), rng.integers(5) / 5) for _ in range(60)]
    rows = [
        {"problem": str(i % 9), "ratings": [r], "rating_probs": [{"-1": p}]}
        for i, (r, p) in enumerate(steps)
    ]
    pairs = [(p > q) + (p == q) / 2 for r, p in steps if r == -1 for s, q in steps if s != -1]
    assert step_auc(rows)["auc"] == pytest.approx(np.mean(pairs))
