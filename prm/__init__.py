"""Process and outcome reward models, after "Let's Verify Step by Step".

Each name is imported on first use, so `import prm` loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prm.analysis.evaluate import evaluate as evaluate_samples
    from prm.analysis.selection import select as select_samples
    from prm.data.formats import ReadOptions, read_problems, read_samples
    from prm.data.records import grade as grade_samples
    from prm.data.records import split_steps
    from prm.inference.reward import make_reward_function
    from prm.inference.sample import sample as generate_samples
    from prm.inference.sampling_params import Sampling
    from prm.inference.score import score as score_samples
    from prm.labels.labellers import label_samples
    from prm.models.store import load_model
    from prm.training.loop import train as train_model
    from prm.training.recipe import Recipe

__all__ = [
    "ReadOptions",
    "Recipe",
    "Sampling",
    "evaluate_samples",
    "generate_samples",
    "grade_samples",
    "label_samples",
    "load_model",
    "make_reward_function",
    "read_problems",
    "read_samples",
    "score_samples",
    "select_samples",
    "split_steps",
    "train_model",
]
_LOCATIONS = {
    "ReadOptions": "data.formats:ReadOptions",
    "Recipe": "training.recipe:Recipe",
    "Sampling": "inference.sampling_params:Sampling",
    "evaluate_samples": "analysis.evaluate:evaluate",
    "generate_samples": "inference.sample:sample",
    "grade_samples": "data.records:grade",
    "label_samples": "labels.labellers:label_samples",
    "load_model": "models.store:load_model",
    "make_reward_function": "inference.reward:make_reward_function",
    "read_problems": "data.formats:read_problems",
    "read_samples": "data.formats:read_samples",
    "score_samples": "inference.score:score",
    "select_samples": "analysis.selection:select",
    "split_steps": "data.records:split_steps",
    "train_model": "training.loop:train",
}


def __getattr__(name: str) -> object:
    if name not in _LOCATIONS:
        raise AttributeError(f"module 'prm' has no attribute {name!r}")
    module, _, attribute = _LOCATIONS[name].partition(":")
    return getattr(importlib.import_module(f"prm.{module}"), attribute)
