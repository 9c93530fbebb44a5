"""The paper's findings in its Figures 3 and 4, each checked against one run's results.

Accuracies here are percentages, and their differences are points. Checks compare means over seeds.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import numpy as np

from prm.analysis.series_titles import TITLES

NOT_TESTED = "Not tested: "
_ORM_SERIES = ("outcome_teacher", "outcome_answer")
_TOLERANCE = 1e-9
Results = Mapping[str, Any]
Verdict = tuple[bool, str]  # Whether the claim holds, and the evidence.


class Finding(TypedDict):
    claim: str
    is_supported: bool
    evidence: str


class _NotTestedError(LookupError):
    """The run lacks a series, a size or an N that a claim is about."""


def _get_curve(results: Results, series: str) -> dict[int, float]:
    if series not in results["series"]:
        raise _NotTestedError(f"the run has no series {series}")
    return {row["samples"]: 100 * row["accuracy"] for row in results["series"][series]}


def _get_curve_by_n(results: Results, series: str) -> dict[int, float]:
    _get_curve(results, series)
    by_n = results["by_n"]
    return {n: 100 * value for n, value in zip(by_n["n"], by_n["accuracy"][series], strict=True)}


def _get_baseline(results: Results, name: str) -> float:
    return 100 * results["baselines"]["accuracy"][name]


def _format_size(size: int) -> str:
    return "1 sample per problem" if size == 1 else f"{size} samples per problem"


def _check_process_labels(results: Results) -> Verdict:
    process = _get_curve(results, "process")
    lead, size, series = min(
        (process[size] - accuracy, size, series)
        for series in _ORM_SERIES
        for size, accuracy in _get_curve(results, series).items()
    )
    return lead > _TOLERANCE, (
        f"The {TITLES['process']} does least well against the {TITLES[series]}, at"
        f" {_format_size(size)}: {lead:+.1f} points."
    )


def _check_teacher_outcomes(results: Results) -> Verdict:
    teacher, answer = (float(np.mean([*_get_curve(results, s).values()])) for s in _ORM_SERIES)
    return teacher > answer + _TOLERANCE, (
        f"On average the {TITLES['outcome_teacher']} solves {teacher:.1f}%, and the"
        f" {TITLES['outcome_answer']} {answer:.1f}%."
    )


def _check_more_labels(results: Results) -> Verdict:
    gains = {}
    for series in ("process_active", "process", *_ORM_SERIES):
        curve = _get_curve(results, series)
        gains[series] = curve[max(curve)] - curve[min(curve)]
    series, process = min(gains, key=gains.__getitem__), _get_curve(results, "process")
    evidence = f"The {TITLES[series]} gains least: {gains[series]:+.1f} points."
    if not {20, 200} <= process.keys():
        if gains[series] > 10:
            raise _NotTestedError("the run's sizes do not include both 20 and 200")
        return False, evidence
    late_gain = process[200] - process[20]
    evidence += f" From 20 to 200 samples, the {TITLES['process']} moves {late_gain:+.1f} points."
    return gains[series] > 10 and late_gain > 2, evidence


def _interpolate_accuracy(curve: dict[int, float], samples: int) -> float:
    """Is linear in log(samples). Past the last size it extends the last segment, if that rises."""
    log_sizes, accuracies = np.log(list(curve)), list(curve.values())
    accuracy = float(np.interp(np.log(samples), log_sizes, accuracies))
    if samples > max(curve) and len(curve) > 1:
        slope = (accuracies[-1] - accuracies[-2]) / (log_sizes[-1] - log_sizes[-2])
        accuracy += max(0.0, slope) * (np.log(samples) - log_sizes[-1])
    return float(accuracy)


def _check_active_learning(results: Results) -> Verdict:
    uniform, fit = _get_curve(results, "process"), results["efficiency"]
    lead, size = min(
        (accuracy - _interpolate_accuracy(uniform, size), size)
        for size, accuracy in _get_curve(results, "process_active").items()
    )
    evidence = (
        f"The {TITLES['process_active']} does least well against the {TITLES['process']} at"
        f" {_format_size(size)}: {lead:+.1f} points."
    )
    if fit["multiplier"] is None:
        return False, f"{evidence} There is no multiplier: {fit['reason']}."
    low, high = fit["interval"]
    evidence += f" The multiplier is {fit['multiplier']:.2f} ({low:.2f} to {high:.2f})."
    return lead >= -1 and low > 1, evidence


def _check_one_sample(results: Results) -> Verdict:
    one_sample, prm = _get_baseline(results, "one_sample"), _get_curve(results, "process")
    worst_prm = min(prm.values())
    orm_accuracies = [
        accuracy
        for series in _ORM_SERIES
        for size, accuracy in _get_curve(results, series).items()
        if size >= 5
    ]
    if not orm_accuracies:
        raise _NotTestedError("the run has no size of 5 or more")
    return min(worst_prm, *orm_accuracies) > one_sample + _TOLERANCE, (
        f"One sample solves {one_sample:.1f}%. The {TITLES['process']} solves at least"
        f" {worst_prm:.1f}%, and from 5 samples on the ORMs at least {min(orm_accuracies):.1f}%."
    )


def _check_majority_voting(results: Results) -> Verdict:
    process, majority = _get_curve(results, "process"), _get_baseline(results, "majority")
    size = max(process)
    return process[size] - majority > 5, (
        f"At {_format_size(size)} the {TITLES['process']} solves {process[size]:.1f}%, and"
        f" majority voting {majority:.1f}%."
    )


def _check_rise_with_n(results: Results) -> Verdict:
    curve = _get_curve_by_n(results, "process")
    if len(curve) < 2:
        raise _NotTestedError("the run has only one N")
    first, last = curve[min(curve)], curve[max(curve)]
    min_change = float(np.diff([*curve.values()]).min())
    return last > first + _TOLERANCE and min_change >= -1, (
        f"The {TITLES['process']} goes from {first:.1f}% at N = {min(curve)} to {last:.1f}% at"
        f" N = {max(curve)}. Its smallest change from one N to the next is"
        f" {min_change:+.1f} points."
    )


def _check_lead_with_n(results: Results) -> Verdict:
    prm, orm = _get_curve_by_n(results, "process"), _get_curve_by_n(results, "outcome_teacher")
    if 10 not in prm or max(prm) == 10:
        raise _NotTestedError("the run's largest N is not above 10")
    early_lead, late_lead = (prm[n] - orm[n] for n in (10, max(prm)))
    return late_lead > early_lead + _TOLERANCE, (
        f"Against the {TITLES['outcome_teacher']}, the {TITLES['process']} is at"
        f" {early_lead:+.1f} points at N = 10, and at {late_lead:+.1f} at N = {max(prm)}."
    )


_CLAIMS: dict[str, Callable[[Results], Verdict]] = {
    "Process labels beat both kinds of outcome label at every data-set size.": (
        _check_process_labels
    ),
    "Outcome labels from the teacher beat final answers, on average over the sizes.": (
        _check_teacher_outcomes
    ),
    "Every series rises by more than 10 points, and the uniform PRM gains over 2 more between 20"
    " and 200 samples.": _check_more_labels,
    "Active learning is never behind the uniform PRM at the same cost by more than a point, and"
    " its multiplier's interval lies above 1.": _check_active_learning,
    "The PRM is above one random sample at every size, and the ORMs from 5 samples on.": (
        _check_one_sample
    ),
    "The largest PRM beats majority voting by more than 5 points.": _check_majority_voting,
    "The PRM's accuracy rises with N, and never falls by more than a point from one N to the"
    " next.": _check_rise_with_n,
    "The PRM's lead over the teacher's ORM is larger at the largest N than at N = 10.": (
        _check_lead_with_n
    ),
}


def compute_findings(results: Results) -> list[Finding]:
    findings = []
    for claim, check_claim in _CLAIMS.items():
        try:
            is_supported, evidence = check_claim(results)
        except _NotTestedError as error:
            is_supported, evidence = False, f"{NOT_TESTED}{error}."
        findings.append(Finding(claim=claim, is_supported=bool(is_supported), evidence=evidence))
    return findings
