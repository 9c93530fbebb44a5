"""The teacher of an experiment: a PRM that is given or trained, or a pool's stored step scores."""

import functools
from typing import Any

from prm import files
from prm.config_schema import SweepConfig
from prm.data.formats import list_sources
from prm.data.jsonl import Record
from prm.experiments.acquisition import Labeller
from prm.experiments.evaluation import Evaluator
from prm.experiments.study import Study
from prm.experiments.train import train_from_config
from prm.labels.teacher import calibrate, label_by_stored_scores, label_by_teacher
from prm.progress import log_message
from prm.training.inputs import read_training_data


def _calibrate_threshold[ConfigType: SweepConfig](
    study: Study[ConfigType], teacher: files.PathLike
) -> float:
    sources, load_teacher = study.config.calibration, study.make_loader(teacher)

    def compute_shard(_: int) -> list[Record]:
        held_out = read_training_data("prm", sources, study.test_problems)
        return [{"threshold": calibrate(load_teacher(), held_out)}]

    cache_key = study.describe_model(teacher) | {
        "labels": [study.run.fingerprint_data(path) for path in list_sources(sources)],
        "test_problems": files.hash_json(study.test_problems),
    }
    stage = study.run.run_stage("calibration", cache_key, 1, compute_shard)
    return next(stage.read_rows())["threshold"]


def prepare_teacher[ConfigType: SweepConfig](
    study: Study[ConfigType], evaluator: Evaluator
) -> tuple[Labeller, dict[str, Any]]:
    """Returns the teacher as a labeller, and its best-of-N accuracy and threshold."""
    config, run = study.config, study.run
    source: files.PathLike = config.teacher
    if not source and config.teacher_training:
        source = run.directory / "models" / "teacher"
        train_from_config(config.teacher_training, source, run.mesh, study.test_problems)
    threshold = config.threshold
    if source and config.calibration:
        threshold = _calibrate_threshold(study, source)
    # The teacher gives neutral ratings, and ratings after an error, only if a student uses them.
    options: dict[str, Any] = {
        "threshold": threshold,
        "rate_neutral": config.prm.neutral_label == "negative",
        "rate_after_first_error": config.prm.train_after_first_error,
    }
    if source:
        load_teacher = study.make_loader(source)
        labeller = Labeller(
            lambda samples: label_by_teacher(load_teacher(), samples, relabel=True, **options),
            study.describe_model(source) | options,
        )
        curves = evaluator.evaluate_model(source, name="teacher")
    else:
        labeller = Labeller(functools.partial(label_by_stored_scores, **options), options)
        curves = evaluator.evaluate_stored_scores("teacher")
    quality = evaluator.summarise_best_of(curves)
    solved = quality["accuracy"]["accuracy"]
    log_message(
        f"The teacher solves {solved:.1%} by best-of-{config.best_of}; its threshold is {threshold}"
    )
    return labeller, quality | {"threshold": threshold}
