"""An ORM on uniform samples from your generator, labelled by their final answers."""

from ml_collections import ConfigDict

from prm.configs import common


def get_config() -> ConfigDict:
    return common.make_training(
        "orm", common.SMALL_MODEL, ("tfds:math",), samples=100, batch_size=256
    )
