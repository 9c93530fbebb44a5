"""A PRM on PRM800K. Variant: lora, which fits a 7B model on one 80 GB card.

Most of ProcessBench's `math` part is in the training split. To evaluate on it, pass
--config.exclude=processbench/math.json
"""

from ml_collections import ConfigDict

from prm.configs import common


def get_config(variant: str = "") -> ConfigDict:
    common.check_variant(variant, "lora")
    if variant != "lora":
        return common.make_prm800k_training(common.SMALL_MODEL)
    config = common.make_prm800k_training(common.LARGE_MODEL)
    config.train.update({"lora_rank": 32, "learning_rate": 1e-4})
    return config
