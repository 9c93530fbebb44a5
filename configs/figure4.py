"""Figure 4 on the embedded world.

Variants: smoke, for tests; full, for more seeds and N to 1,000.
"""

from ml_collections import ConfigDict

from prm.config_schema import Figure4Config
from prm.configs import common


def get_config(variant: str = "") -> ConfigDict:
    common.check_variant(variant, "smoke", "full")
    config = common.make_study(Figure4Config(), "figure4", variant)
    common.use_world(config, is_smoke=variant == "smoke")
    if variant == "smoke":
        config.sizes, config.seeds = (1, 2, 5), 2
    elif variant == "full":
        config.seeds, config.test_pool_size = 5, 1000
    return config
