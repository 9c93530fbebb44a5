"""Selection rules, compared on the embedded world. Variant: smoke."""

from ml_collections import ConfigDict

from prm.config_schema import SelectionConfig
from prm.configs import common


def get_config(variant: str = "") -> ConfigDict:
    common.check_variant(variant, "smoke")
    config = common.make_study(SelectionConfig(), "selection", variant)
    common.use_world(config, is_smoke=variant == "smoke")
    config.sizes = (1, 2, 3, 5, 10, 20)
    if variant == "smoke":
        config.update({"sizes": (1, 2), "target_size": 2, "seeds": 1})
    return config
