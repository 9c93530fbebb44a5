#!/bin/bash
# Installs the bundle in the current directory into .venv. TPU images ship a Python that is too old
# for JAX, so uv provides the one in .python-version.
set -euo pipefail
python3 -m pip install --quiet --upgrade --target .uv uv
.uv/bin/uv venv --allow-existing .venv
# The tpu extra is jax[tpu] and the gs:// libraries.
.uv/bin/uv pip install --python .venv --constraints constraints.txt \
  --editable ".[${PRM_EXTRAS:-tpu,tfds}]"
