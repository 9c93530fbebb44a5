"""Checks the file of `pool_path`, and derives the sizes that a config leaves open from it."""

import collections
import dataclasses
import statistics

from prm.config_schema import PAPER_SIZES, SweepConfig
from prm.data.formats import read_samples
from prm.data.jsonl import format_location
from prm.data.records import get_problem_id, is_finished
from prm.errors import UserError
from prm.experiments.series import check_sweep
from prm.experiments.study import split_problems


def _count_samples(config: SweepConfig) -> collections.Counter[str]:
    has_teacher = config.teacher or config.teacher_training
    counts: collections.Counter[str] = collections.Counter()
    for sample in read_samples(config.pool_path):
        if not has_teacher and sample.get("rating_probs") is None and is_finished(sample):
            raise UserError(
                f"{format_location(sample)}: no `rating_probs`; pool_path needs step"
                " scores, from `prm score`"
            )
        counts[get_problem_id(sample)] += 1
    return counts


def resolve_pool_sizes[ConfigType: SweepConfig](config: ConfigType) -> ConfigType:
    """Fills in `sizes`, `pool_size` and `best_of`. Without `pool_path`, changes nothing."""
    if not config.pool_path:
        return config
    counts = _count_samples(config)
    train_counts, test_counts = (
        [counts[get_problem_id(problem)] for problem in problems]
        for problems in split_problems(config)
    )
    if 0 < config.test_pool_size < max(test_counts):
        raise UserError(
            f"test_pool_size={config.test_pool_size}, but {config.pool_path} has up to"
            f" {max(test_counts)} samples per test problem; raise it, or set it to 0"
        )
    max_n = config.test_pool_size or min(test_counts)
    if config.best_of > max_n:
        raise UserError(
            f"best_of={config.best_of}, but a test problem of {config.pool_path} has {max_n}"
            " samples; lower it, or set test_pool_size to count missing samples as unfinished"
        )
    max_size = statistics.median_low(train_counts) - config.selector_samples_per_problem
    if max_size < 1:
        raise UserError(
            f"{config.pool_path} has too few samples per problem to select from, with"
            f" selector_samples_per_problem={config.selector_samples_per_problem}"
        )
    config = dataclasses.replace(
        config,
        sizes=config.sizes or tuple(size for size in PAPER_SIZES if size <= max_size),
        pool_size=max(train_counts),
        best_of=config.best_of or max_n,
    )
    check_sweep(config)
    return config
