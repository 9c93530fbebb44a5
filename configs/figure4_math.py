"""Figure 4 on MATH at the paper's scale, for a pod slice: a 7B teacher and 1.5B students.

The teacher is trained on PRM800K first, unless `teacher` names one. Variant: tiny, which only
shows that the pieces fit, on a CPU.
"""

from ml_collections import ConfigDict

from prm.config_schema import Figure4Config
from prm.configs import common


def get_config(variant: str = "") -> ConfigDict:
    common.check_variant(variant, "tiny")
    config = common.make_study(Figure4Config(), "figure4_math", variant)
    config.base = config.generator = common.SMALL_MODEL
    config.sampling.update(common.FEW_SHOT)
    config.train_problems, config.test_problems = "tfds:math", "tfds:math:test"
    config.teacher_training = common.make_prm800k_training(common.LARGE_MODEL)
    for key in ("mesh", "preset", "explicit_keys"):
        del config.teacher_training[key]
    for objective in ("prm", "orm"):
        config[objective].update({"batch_size": 256, "row_length": 4096})
    config.sizing = ConfigDict({"train_problems": 12_000, "test_problems": 500, "tokens": 400})
    if variant == "tiny":
        config.base = config.generator = "HuggingFaceTB/SmolLM2-135M-Instruct"
        config.teacher_training.model = config.base
        config.teacher_training.train.update({"batch_size": 1, "max_steps": 2})
        config.update({"max_train_problems": 4, "max_test_problems": 4, "sizes": (1,), "seeds": 1})
        config.update({"pool_size": 8, "test_pool_size": 8, "best_of": 4})
        config.sampling.update({"max_tokens": 128, "temperature": 0.5})
        for objective in ("prm", "orm"):
            config[objective].update({"batch_size": 4, "row_length": 0, "max_steps": 1})
    return config
