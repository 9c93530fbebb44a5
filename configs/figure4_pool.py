"""Figure 4 on a scored pool, with its step scores as the teacher. Set `pool_path` and `base`."""

from ml_collections import ConfigDict

from prm.config_schema import Figure4Config
from prm.configs import common


def get_config() -> ConfigDict:
    config = common.make_study(Figure4Config(), "figure4_pool", "")
    config.test_share = 0.2
    # The file decides these: the paper's sizes as far as it has samples, and best-of-all.
    config.update({"sizes": (), "pool_size": 0, "test_pool_size": 0, "best_of": 0})
    common.set_student_recipes(config, batch_size=8, learning_rate=1e-4)
    for key in ("generator", "sampling", "teacher", "calibration", "prepare"):
        del config[key]
    for split in ("train", "test"):
        del config[f"{split}_problems"], config[f"{split}_pool"]
    return config
