"""A 7B PRM on all of PRM800K, for a pod slice."""

from ml_collections import ConfigDict

from prm.configs import common


def get_config() -> ConfigDict:
    return common.make_prm800k_training(common.LARGE_MODEL)
