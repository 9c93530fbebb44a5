"""Resumable training state. Each checkpoint is whole or ignored, and only the newest is kept."""

from typing import Any

import jax
from etils import epath

from prm import files, hosts
from prm.models import store
from prm.training.step import TrainState

_POSITION = "position.json"


def _list_complete_steps(directory: epath.Path) -> list[int]:
    steps = directory.iterdir() if directory.exists() else ()
    return sorted(int(p.name) for p in steps if p.name.isdigit() and (p / _POSITION).exists())


def _number_leaves(state: TrainState) -> Any:
    return {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(state))}


def save_checkpoint(
    directory: epath.Path, state: TrainState, step: int, examples_drawn: int
) -> None:
    store.save_arrays(directory / str(step) / "state", _number_leaves(state))
    if hosts.is_primary_process():
        # Written last, this marks the checkpoint whole on stores that cannot rename.
        position = {"step": step, "examples_drawn": examples_drawn}
        files.write_json(directory / str(step) / _POSITION, position)
        for old in directory.iterdir():
            if old.name != str(step):
                old.rmtree(missing_ok=True)
    hosts.reduce_flags()


def restore_checkpoint(directory: epath.Path, state: TrainState) -> tuple[TrainState, int]:
    """The newest state, laid out like the one given, and its step; or the one given, and 0."""
    if not (steps := _list_complete_steps(directory)):
        return state, 0
    abstract = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), _number_leaves(state)
    )
    for leaf in jax.tree.leaves(state):
        leaf.delete()  # Two states may not fit.
    leaves = store.load_arrays(directory / str(steps[-1]) / "state", abstract)
    ordered = [leaves[str(index)] for index in range(len(leaves))]
    return jax.tree.unflatten(jax.tree.structure(state), ordered), steps[-1]
