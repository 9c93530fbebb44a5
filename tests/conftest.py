import os
import tempfile

# Tests compile into a directory of their own, which their subprocesses share.
_CACHE = tempfile.TemporaryDirectory(prefix="prm-test-cache-")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _CACHE.name)
os.environ["JAX_PLATFORMS"] = "cpu"

import jax  # noqa: E402
import pytest  # noqa: E402
from support import make_random_model, make_solutions  # noqa: E402

from prm import runtime  # noqa: E402
from prm.models import sharding, store  # noqa: E402
from prm.training.loop import train  # noqa: E402
from prm.training.recipe import Recipe  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
runtime.configure()


@pytest.fixture(scope="session")
def one_device():
    return sharding.make_mesh(jax.devices()[:1])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, one_device):
    """The directory of a random base model with a byte-level tokenizer."""
    directory = tmp_path_factory.mktemp("tiny") / "base"
    store.save_model(make_random_model(one_device), directory)
    return directory


@pytest.fixture(scope="session")
def tiny_prm(tiny_model, one_device):
    """The directory of a PRM that has learned that steps saying "oops" are wrong."""
    directory = tiny_model.parent / "prm"
    recipe = Recipe(epochs=12, learning_rate=1e-2, batch_size=16)
    train("prm", make_solutions(64), tiny_model, directory, recipe, one_device)
    return directory
