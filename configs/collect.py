"""The collection loop, on the embedded world with its checker.

Variants: smoke; own, for your models and problems, labelled by people.
"""

from ml_collections import ConfigDict

from prm.config_schema import CollectConfig
from prm.configs import common


def get_config(variant: str = "") -> ConfigDict:
    common.check_variant(variant, "smoke", "own")
    config = common.make_study(CollectConfig(), "collect", variant)
    config.pool_size = 100  # Fresh samples of each problem in each generation.
    for key in ("pool_path", "train_pool", "test_pool"):
        del config[key]
    if variant == "own":
        config.update({"labeller": "people", "pool_size": 16, "test_pool_size": 64, "best_of": 64})
        config.prm.batch_size = 16
        return config
    common.use_world(config, is_smoke=variant == "smoke")
    if variant == "smoke":
        config.update({"generations": 2, "budget": 40})
    return config
