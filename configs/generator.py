"""Teaches a base model the step format, on its own few-shot samples with the right answer."""

from ml_collections import ConfigDict

from prm.configs import common


def get_config() -> ConfigDict:
    config = common.make_training(
        "generator", common.SMALL_MODEL, ("tfds:math",), samples=8, batch_size=128
    )
    config.generator = config.get_oneway_ref("model")
    config.sampling.update(common.FEW_SHOT)
    return config
