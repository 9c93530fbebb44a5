import copy

import numpy as np
import pytest

from prm.analysis.efficiency import efficiency, get_paper_points
from prm.analysis.findings import compute_findings
from prm.analysis.sensitivity import estimate_efficiency

SIZES = [1, 2, 5, 10, 20, 50, 100, 200]


def make_results():
    """Returns results that support all eight claims."""

    def make_rows(start, selector_cost=0):
        return [
            {"samples": size + selector_cost, "accuracy": start + 0.1 * np.log10(size)}
            for size in SIZES
        ]

    return {
        "series": {
            "process_active": make_rows(0.6, selector_cost=1),
            "process": make_rows(0.5),
            "outcome_teacher": make_rows(0.3),
            "outcome_answer": make_rows(0.25),
        },
        "efficiency": {"multiplier": 2.0, "interval": [1.5, 3.0]},
        "baselines": {"accuracy": {"one_sample": 0.2, "majority": 0.4}},
        "by_n": {
            "n": [1, 10, 100, 500],
            "accuracy": {
                "process": [0.2, 0.5, 0.7, 0.73],
                "outcome_teacher": [0.2, 0.4, 0.5, 0.53],
            },
        },
    }


def list_unsupported(results):
    findings = compute_findings(results)
    return [number for number, finding in enumerate(findings, 1) if not finding["is_supported"]]


def test_results_with_the_papers_shape_support_all_eight_claims():
    assert len(compute_findings(make_results())) == 8 and list_unsupported(make_results()) == []


@pytest.mark.parametrize(
    "claim, path, value",
    [
        (1, ("series", "outcome_teacher", 1, "accuracy"), 0.54),
        (2, ("series", "outcome_answer", 7, "accuracy"), 0.72),
        (3, ("series", "outcome_teacher", 7, "accuracy"), 0.39),
        (3, ("series", "process", 7, "accuracy"), 0.645),
        (4, ("series", "process_active", 5, "accuracy"), 0.655),
        (4, ("efficiency", "interval", 0), 0.99),
        (5, ("baselines", "accuracy", "one_sample"), 0.33),
        (6, ("baselines", "accuracy", "majority"), 0.69),
        (7, ("by_n", "accuracy", "process", 3), 0.685),
        (8, ("by_n", "accuracy", "outcome_teacher", 3), 0.64),
    ],
)
def test_each_claim_fails_alone_on_its_own_counterexample(claim, path, value):
    results = copy.deepcopy(make_results())
    if claim == 2:
        results["series"]["outcome_answer"][6]["accuracy"] = 0.69
    container = results
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    assert list_unsupported(results) == [claim]


def test_a_claim_about_a_missing_series_is_not_tested():
    results = make_results()
    del results["series"]["outcome_teacher"]
    assert list_unsupported(results) == [1, 2, 3, 5, 8]
    assert compute_findings(results)[0]["evidence"].startswith("Not tested")


def test_sensitivity_refits_the_papers_points():
    points = get_paper_points()
    draws = {(point.series, point.samples): np.full(10, point.accuracy) for point in points}
    fit = estimate_efficiency(points, draws, selector_cost=1)
    by_cost = {row["selector_cost"]: row["multiplier"] for row in fit["by_selector_cost"]}
    assert [by_cost[0], by_cost[1]] == pytest.approx([3.32, 2.58], abs=0.005)
    by_sizes = {tuple(row["sizes"]): row["multiplier"] for row in fit["by_sizes"]}
    small = [point for point in points if point.samples <= 11]
    assert by_sizes[1, 2, 5, 10] == pytest.approx(efficiency(small)["multiplier"])
