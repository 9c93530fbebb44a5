"""The paper's Figure 4: process against outcome labels, and active learning."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from prm import hosts
from prm.analysis import evaluate, learning_curves
from prm.analysis.efficiency import describe_fit, write_points
from prm.analysis.findings import compute_findings
from prm.analysis.intervals import compute_interval, resample_over_seeds
from prm.analysis.learning_curves import Grid
from prm.analysis.selection import select
from prm.analysis.sensitivity import estimate_efficiency
from prm.config_schema import Figure4Config
from prm.data.jsonl import Record, read_rows
from prm.data.records import list_labelled_steps
from prm.errors import UserError
from prm.experiments import report
from prm.experiments.acquisition import LabelSource
from prm.experiments.evaluation import Curves, Evaluator
from prm.experiments.run import Run
from prm.experiments.scored_pool import resolve_pool_sizes
from prm.experiments.series import Series, Sweep, check_sweep
from prm.experiments.study import Study
from prm.experiments.teacher import prepare_teacher
from prm.inference.score import score

SERIES = {
    "process_active": Series("convincing"),
    "process": Series(),
    "outcome_teacher": Series(supervision="teacher_outcome"),
    "outcome_answer": Series(supervision="final_answer"),
    "process_shuffled": Series(supervision="shuffled_steps"),
}
_EXAMPLE_COUNT = 4


def check_config(config: Figure4Config) -> None:
    check_sweep(config)
    if not config.series or not set(config.series) <= SERIES.keys():
        raise UserError(f"series={','.join(config.series)}; choose from {', '.join(SERIES)}")


def _compute_label_agreement(evaluator: Evaluator, labelled: list[Record]) -> float | None:
    """Returns the fraction of solutions whose ratings, up to an error, equal the checker's."""
    if evaluator.checker is None:
        return None
    pairs = zip(labelled, evaluator.checker(labelled), strict=True)
    return float(
        np.mean(
            [list_labelled_steps(rated) == list_labelled_steps(exact) for rated, exact in pairs]
        )
    )


def _analyze_reward_model(evaluator: Evaluator, model_name: str) -> Record:
    """Returns weighted voting, Table 4's rules and some high-scoring errors, for one PRM."""
    study, pool, config = evaluator.study, evaluator.pool, evaluator.config
    source = study.run.directory / "models" / model_name
    load_model = study.make_loader(source)

    def list_samples(index: int) -> Iterator[Record]:
        for problem in pool.load_shard(index):
            copy_counts = np.bincount(problem.inverse_indices).tolist()
            for sample, copies in zip(problem.distinct, copy_counts, strict=True):
                yield sample | {"copies": copies, "graded_by": config.grader}

    scored = study.run.run_stage(
        f"closer_look/{model_name}",
        study.describe_model(source) | {"pool": pool.stage.fingerprint},
        pool.shard_count,
        lambda index: score(load_model(), list_samples(index)),
    )

    def summarise_scores(_: int) -> list[Record]:
        rows = (row for row in scored.read_rows() for _ in range(row["copies"]))
        pool_size = config.test_pool_size or None
        table = evaluate.evaluate(rows, [config.best_of], pool_size=pool_size, table4=True)
        incorrect = (row for row in read_rows(scored.shard_paths[0]) if not row["is_correct"])
        ranked = sorted(select(incorrect, 1), key=lambda sample: -sample["prm_score"])
        stride = max(1, len(ranked) // (4 * _EXAMPLE_COUNT))  # Spans the top quarter.
        examples = ranked[::stride][:_EXAMPLE_COUNT]
        if evaluator.checker:
            examples = list(evaluator.checker(examples))
        return [{"model": model_name, "evaluation": table, "convincing_wrong": examples}]

    cache_key = {"scores": scored.fingerprint, "best_of": config.best_of}
    stage = study.run.run_stage(f"closer_look_summary/{model_name}", cache_key, 1, summarise_scores)
    return next(stage.read_rows())


def _summarise_by_n(
    grid: Grid, size: int, baselines: Curves, n_values: list[int]
) -> dict[str, Any]:
    """Returns the data of Figure 4b: the uniform series at one size, and the baselines."""
    curves = {
        name: cell.curves["accuracy"]
        for (name, samples), cell in grid.items()
        if samples == size and SERIES[name].rule is None
    }
    return {
        "samples": size,
        "n": n_values,
        "accuracy": {name: a.mean(axis=(0, 1)).tolist() for name, a in curves.items()},
        "seed_spread": {name: a.mean(axis=0).std(axis=0).tolist() for name, a in curves.items()},
        "interval": {name: compute_interval(resample_over_seeds(a)) for name, a in curves.items()},
        "baselines": {name: a.mean(axis=0).tolist() for name, a in baselines.items()},
    }


def run_experiment(config: Figure4Config, run: Run) -> dict[str, Any]:
    config = resolve_pool_sizes(config)
    study = Study(config, run)
    evaluator = Evaluator(study)
    baselines = evaluator.evaluate_baselines()
    labeller, teacher = prepare_teacher(study, evaluator)
    sweep = Sweep(LabelSource(study, labeller), evaluator)
    grid = sweep.run_students({name: SERIES[name] for name in SERIES if name in config.series})

    max_size, n_index = max(config.sizes), evaluator.best_of_index
    labelled = sweep.get_uniform_labels(max_size, config.seed)
    untrained = study.train_student(
        "no-labels", "prm", labelled[:100], config.seed, run.mesh, max_steps=0
    )
    baselines["no_labels"] = evaluator.evaluate_model(untrained)["accuracy"]
    points = learning_curves.list_points(grid, sweep.seeds, n_index)
    draws = learning_curves.resample_grid(grid, n_index)
    results: dict[str, Any] = {
        "efficiency": estimate_efficiency(points, draws, config.selector_samples_per_problem),
        "best_of": config.best_of,
        "problems": {"train": len(study.train_problems), "test": len(study.test_problems)},
        "baselines": evaluator.summarise_best_of(baselines),
        "teacher": teacher | {"label_agreement": _compute_label_agreement(evaluator, labelled)},
        "series": learning_curves.summarise_grid(grid, n_index),
        "by_n": _summarise_by_n(grid, max_size, baselines, evaluator.n_values),
        "closer_look": None,
    }
    if "process" in config.series:
        model_name = f"process-{max_size}-seed{config.seed}"
        results["closer_look"] = _analyze_reward_model(evaluator, model_name)
    findings = results["findings"] = compute_findings(results)
    if hosts.is_primary_process():
        write_points(points, run.directory / "points.csv")
        report.write_report(run.directory, config, points, results)
    supported_count = sum(finding["is_supported"] for finding in findings)
    summary = (
        f"{describe_fit(results['efficiency'])} The run supports {supported_count} of the paper's"
        f" {len(findings)} findings. See {run.directory / 'report.html'}"
    )
    return results | {"summary": summary}
