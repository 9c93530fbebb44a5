"""The paper's phase 2: sample, rank with the current PRM, label convincing errors, retrain."""

import collections
import functools
import math
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from prm import files, hosts, settings
from prm.analysis import plots
from prm.analysis.candidates import Candidates, sort_by_score
from prm.analysis.selection import make_problem_rng
from prm.config_schema import CollectConfig
from prm.data.jsonl import Record, write_rows
from prm.data.records import group_by_problem, list_labelled_steps
from prm.errors import UserError
from prm.experiments.acquisition import Labeller, load_candidates, score_pool
from prm.experiments.evaluation import Evaluator
from prm.experiments.pool import apply_grader, sample_pool
from prm.experiments.run import Run, fingerprint_function
from prm.experiments.study import Study, check_study
from prm.labels.rollouts import label_by_rollouts
from prm.labels.teacher import label_by_teacher
from prm.progress import log_message
from prm.training.inputs import read_training_data

_REQUIRED_KEYS = {"checker": "checker", "teacher": "labelling_model"}  # By labeller.


def check_config(config: CollectConfig) -> None:
    check_study(config)
    if (key := _REQUIRED_KEYS.get(config.labeller)) and not getattr(config, key):
        raise UserError(f"the {config.labeller} labeller needs --config.{key}=...")
    if config.budget < config.generations:
        raise UserError(f"budget={config.budget} is below generations={config.generations}")


def _label_by_people(study: Study[CollectConfig], samples: Sequence[Record]) -> list[Record]:
    from prm.labels.people import label_by_people

    options = {k: v for k, v in vars(study.config.people).items() if v not in ("", None)}
    # Every rating is on disk already, so SIGTERM may end the process at once.
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        return label_by_people(samples, study.run.directory / "ratings.sqlite", **options)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _make_labeller(study: Study[CollectConfig]) -> Labeller:
    config = study.config
    match config.labeller:
        case "teacher":
            load_teacher = study.make_loader(config.labelling_model)
            return Labeller(
                lambda samples: label_by_teacher(load_teacher(), samples, config.threshold),
                study.describe_model(config.labelling_model) | {"threshold": config.threshold},
            )
        case "rollouts":
            load_generator = study.make_loader(config.generator)
            grader = functools.partial(apply_grader, grader=config.grader)
            options = (config.rollouts, "binary", config.seed, config.sampling, grader)
            return Labeller(
                lambda samples: label_by_rollouts(load_generator(), samples, *options),
                {"rollouts": config.rollouts},
            )
        case "people":
            return Labeller(functools.partial(_label_by_people, study), {})
        case "checker":
            cache_key: dict[str, object] = {"checker": fingerprint_function(config.checker)}
            return Labeller(settings.import_function(config.checker), cache_key)


def _acquire_generation(
    study: Study[CollectConfig],
    number: int,
    budget: int,
    prm: files.PathLike,
    labelled: list[Record],
    labeller: Labeller,
) -> list[Record]:
    """Returns one generation's labels. With no `prm` yet, it selects uniformly."""
    config, run, problems = study.config, study.run, study.train_problems
    name, seed = f"generation-{number}", config.seed * 1000 + number
    pool = sample_pool(run, config, name, problems, config.pool_size, seed)
    scores = score_pool(study, name, pool, prm, run.mesh) if prm else None
    max_per_problem = max(config.most_per_problem, math.ceil(budget / len(problems)))
    labelled_by_problem = group_by_problem(labelled)

    def shortlist_shard(index: int) -> Iterator[Record]:
        finished = load_candidates(pool, index, scores.shard_paths[index] if scores else None)
        for problem, samples in zip(pool.load_shard(index), finished, strict=True):
            rng = make_problem_rng(seed, problem.problem_id)
            best = Candidates(samples, labelled_by_problem.get(problem.problem_id, []), rng).fresh
            if prm:
                best = sorted(sort_by_score(best), key=lambda candidate: candidate.correct)
            for rank, candidate in enumerate(best[:max_per_problem]):
                priority = [candidate.correct, -candidate.score[0]] if prm else [rank]
                sample = problem.distinct[candidate.index] | {"generation": number}
                yield {"order": [*priority, rng.random()], "sample": sample}

    cache_key = {"candidates": (scores or pool.stage).fingerprint, "count": max_per_problem}
    shortlist = run.run_stage(f"shortlist/{name}", cache_key, pool.shard_count, shortlist_shard)

    def label_shortlist(_: int) -> Iterable[Record]:
        best = sorted(shortlist.read_rows(), key=lambda row: row["order"])[:budget]
        return labeller.label_samples([row["sample"] for row in best]) if best else []

    labels_key = labeller.cache_key | {"shortlist": shortlist.fingerprint, "budget": budget}
    return list(run.run_stage(f"labels/{name}", labels_key, 1, label_shortlist).read_rows())


def _count_labels(labelled: list[Record]) -> dict[str, Any]:
    ratings = collections.Counter(r for sample in labelled for _, r in list_labelled_steps(sample))
    solutions = sum(not sample.get("alternative") for sample in labelled)
    return {"solutions": solutions, "labels": {str(r): ratings[r] for r in (-1, 0, 1)}}


def _save_figure(run_directory: epath.Path, generations: list[Record]) -> None:
    figure, (axes,) = plots.make_panels(1)
    rows = [row for row in generations if row["solutions"]]
    line = (
        [row["solutions"] for row in rows],
        [row["accuracy"]["accuracy"] for row in rows],
        [row["interval"]["accuracy"] for row in rows],
    )
    plots.draw_lines(axes, {"prm": line}, "Labelled solutions", "% solved", "By generation")
    plots.save_figure(figure, run_directory / "collect.png")


def run_experiment(config: CollectConfig, run: Run) -> dict[str, Any]:
    if config.labeller == "people" and (
        files.is_remote(run.directory) or run.mesh.is_multi_process
    ):
        raise UserError("labelling by people needs one host and a local --workdir")
    study = Study(config, run)
    labeller = _make_labeller(study)
    labelled = read_training_data("prm", config.labels, study.test_problems)
    evaluator = Evaluator(study)
    baselines = evaluator.summarise_best_of(evaluator.evaluate_baselines())
    prm: files.PathLike = config.selector
    generations, acquired_count = [], 0
    for number in range(0 if prm or labelled else 1, config.generations + 1):
        acquired, name = [], f"prm-{number}"
        if number:
            budget = config.budget * number // config.generations - acquired_count
            acquired = _acquire_generation(study, number, budget, prm, labelled, labeller)
            labelled, acquired_count = labelled + acquired, acquired_count + len(acquired)
        if any(map(list_labelled_steps, labelled)):
            # Each PRM learns all the labels so far, from the same initial model.
            prm = study.train_student(name, "prm", labelled, config.seed, run.mesh, config.selector)
        if not prm:
            raise UserError(f"generation {number} gave no labels; does the generator ever finish?")
        incorrect = [not sample["is_correct"] for sample in acquired]
        row = {
            "generation": number,
            **_count_labels(labelled),
            "wrong_answer_share": float(np.mean(incorrect)) if incorrect else None,
            **evaluator.summarise_best_of(evaluator.evaluate_model(prm, name=name)),
        }
        generations.append(row)
        log_message(
            f"Generation {number}: {row['solutions']} labelled solutions, and"
            f" {row['accuracy']['accuracy']:.1%} solved by best-of-{config.best_of}"
        )
        if hosts.is_primary_process():
            write_rows(labelled, run.directory / "labels.jsonl")
    if hosts.is_primary_process():
        _save_figure(run.directory, generations)
    return {
        "best_of": config.best_of,
        "baselines": baselines,
        "generations": generations,
        "summary": f"Acquired {acquired_count} labelled solutions. The last PRM is {prm}",
    }
