"""Saves model directories, and loads those or Hugging Face ones."""

import dataclasses
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

from etils import epath
from jax.sharding import Mesh

from prm import files, hosts
from prm.data.tokenizer import TextFormat, Tokenizer
from prm.errors import UserError
from prm.models import huggingface, sharding
from prm.models.model import Model, ModelMetadata, resolve_dtype
from prm.models.shape import ModelConfig

FORMAT_VERSION = 1
MANIFEST = "model.json"
_ORBAX = threading.Lock()  # It numbers its operations globally, so two at once collide.


def save_arrays(path: epath.Path, arrays: Any) -> None:
    with _ORBAX:
        from orbax.checkpoint import v1 as orbax

        try:
            orbax.save(path, arrays, checkpointable_name="state", overwrite=True)
        except (OSError, ValueError) as error:  # TensorStore raises the second.
            for code in files.DISK_FULL_CODES:
                if os.strerror(code) in str(error):
                    raise OSError(code, os.strerror(code), os.fspath(path)) from None
            raise


def load_arrays(path: epath.Path, abstract: Any) -> Any:
    """Reads each array in the type and the layout asked for, whatever mesh saved it."""
    with _ORBAX:
        import orbax.checkpoint as orbax

        # The v1 `load` waits for every host, but hosts load at their own pace, or not at all.
        layouts = orbax.checkpoint_utils.construct_restore_args(abstract)
        try:
            wanted = orbax.args.PyTreeRestore(abstract, layouts)
            return orbax.PyTreeCheckpointHandler().restore(path / "state", args=wanted)
        except (OSError, ValueError, KeyError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"{path}: missing or damaged: {cause}") from None


def is_saved(directory: files.PathLike) -> bool:
    return (files.make_path(directory) / MANIFEST).exists()


def save_model(model: Model, directory: files.PathLike, training: Any = None) -> None:
    """All hosts call this. The manifest is written last, so a directory that has one is whole."""
    path, spec = files.make_path(directory), model.spec
    weights = {name.replace("/", "."): array for name, array in model.params.items()}
    save_arrays(path / "weights", weights)
    if hosts.is_primary_process():
        for name, content in spec.tokenizer.files.items():
            files.write_bytes(path / "tokenizer" / name, content)
        manifest = {
            "format_version": FORMAT_VERSION,
            "objective": spec.objective,
            "shape": dataclasses.asdict(spec.shape),
            "layout": dataclasses.asdict(spec.layout),
            "tokenizer_files": sorted(spec.tokenizer.files),
            "training": training,
            "seen": sorted(spec.seen),
        }
        files.write_json(path / MANIFEST, manifest)
    hosts.reduce_flags()


def read_manifest(directory: files.PathLike) -> dict[str, Any]:
    manifest = files.read_json(files.make_path(directory) / MANIFEST)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{directory}: this release reads model format {FORMAT_VERSION}; upgrade prm"
        )
    return manifest


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=4)
def _get_shared_tokenizer(contents: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    return Tokenizer(dict(contents))


def load_shape(source: files.PathLike) -> ModelConfig:
    """Reads no weights."""
    if not is_saved(source):
        return huggingface.read_shape(huggingface.fetch_files(source, "config.json"))
    return ModelConfig(
        **{k: _convert_to_tuples(v) for k, v in read_manifest(source)["shape"].items()}
    )


def load_spec(source: files.PathLike) -> ModelMetadata:
    """Reads no weights."""
    if not is_saved(source):
        return huggingface.read_spec(huggingface.fetch_files(source, *huggingface.TEXT_FILES))
    manifest, directory = read_manifest(source), files.make_path(source) / "tokenizer"
    contents = tuple(
        (name, (directory / name).read_bytes()) for name in manifest["tokenizer_files"]
    )
    layout = TextFormat(**{k: _convert_to_tuples(v) for k, v in manifest["layout"].items()})
    tokenizer, seen = _get_shared_tokenizer(contents), frozenset(manifest["seen"])
    return ModelMetadata(load_shape(source), tokenizer, layout, manifest["objective"], seen)


def load_model(
    source: files.PathLike,
    dtype: str = "auto",
    mesh: Mesh | None = None,
    devices: Sequence[Any] | None = None,
) -> Model:
    """Loads a saved model, or a Hugging Face directory or name, straight onto a mesh.

    With no mesh, the model is laid out for sampling or scoring on `devices`, or on this host's.
    """
    spec, kind = load_spec(source), resolve_dtype(dtype)
    mesh = mesh or sharding.make_inference_mesh(spec.shape, kind.itemsize, devices)
    wanted = sharding.make_abstract_weights(spec.shape, mesh, kind)
    if not is_saved(source):
        return Model(spec, huggingface.read_weights(source, spec.shape, wanted), mesh)
    abstract = {name.replace("/", "."): array for name, array in wanted.items()}
    weights = load_arrays(files.make_path(source) / "weights", abstract)
    return Model(spec, {name.replace(".", "/"): array for name, array in weights.items()}, mesh)


def fingerprint_model(source: files.PathLike) -> str:
    """Changes when the model does."""
    if is_saved(source):
        return files.hash_json(read_manifest(source))
    directory = huggingface.fetch_weights(source)
    paths = [directory / "config.json", *huggingface.list_weight_files(directory)]
    return files.hash_json([files.hash_file(path) for path in paths])
