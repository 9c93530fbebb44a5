"""Fine-tunes a base model on maths text. MathMix is not public: set `data` to your corpus."""

from ml_collections import ConfigDict

from prm.configs import common


def get_config() -> ConfigDict:
    return common.make_training("lm", common.SMALL_MODEL, data=(), batch_size=256, row_length=2048)
