"""One entry point for every labeller."""

from collections.abc import Iterable
from typing import Any

from prm.data.jsonl import Record
from prm.errors import UserError
from prm.labels.rollouts import label_by_rollouts
from prm.labels.teacher import label_by_teacher
from prm.models.model import Model

_MODEL_LABELLERS: dict[str, Any] = {"teacher": label_by_teacher, "rollouts": label_by_rollouts}


def label_samples(
    model: Model, samples: Iterable[Record], by: str = "teacher", **options: object
) -> Iterable[Record]:
    """Sets `ratings`. `options` are those of `label_by_teacher` or `label_by_rollouts`."""
    if by not in _MODEL_LABELLERS:
        raise UserError(
            f"by={by!r}; choose from {', '.join(_MODEL_LABELLERS)}, or call label_by_people"
        )
    return _MODEL_LABELLERS[by](model, samples, **options)
