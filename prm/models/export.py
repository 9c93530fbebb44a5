"""Writes a model as a directory that `transformers` loads with no remote code."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax
import jinja2
import numpy as np
import safetensors.numpy

from prm import files
from prm.errors import UserError
from prm.models import store
from prm.models.huggingface import EXPORT_RECORD
from prm.models.huggingface_config import FAMILIES, SIZES, map_tensor_names
from prm.models.model import CLASS_NAMES, Model, ModelMetadata

_SHARD_BYTES = 4 * 2**30


def _make_config(spec: ModelMetadata, dtype: str) -> dict[str, Any]:
    """The base's own config where it has one; a model trained from scratch is a Llama."""
    shape = spec.shape
    config = json.loads(spec.tokenizer.files.get("config.json", "{}")) or {
        "model_type": "llama",
        **{setting: getattr(shape, field) for field, setting in SIZES.items()},
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": shape.norm_epsilon,
        "rope_theta": shape.rope_base,
        "tie_word_embeddings": shape.tied,
        "bos_token_id": spec.layout.start_id,
        "eos_token_id": list(spec.layout.end_ids),
    }
    for stale in ("auto_map", "id2label", "label2id", "num_labels", "_name_or_path"):
        config.pop(stale, None)
    head = "ForTokenClassification" if shape.classes else "ForCausalLM"
    config |= {"architectures": [FAMILIES[config["model_type"]] + head]}
    if shape.classes:
        names = dict(enumerate(CLASS_NAMES[shape.classes]))
        config |= {"id2label": names, "label2id": {name: i for i, name in names.items()}}
    return config | {"dtype": dtype, "torch_dtype": dtype}


def _make_shards(model: Model, dtype: str) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, (stored, transposed) in map_tensor_names(model.spec.shape).items():
        weight = np.asarray(model.params[name])
        for tensor, array in zip(
            stored, weight if name.startswith("layers/") else [weight], strict=True
        ):
            if sum(a.nbytes for a in shard.values()) > _SHARD_BYTES:
                yield shard
                shard = {}
            shard[tensor] = np.ascontiguousarray(array.T if transposed else array, dtype)
    yield shard


def export_model(source: files.PathLike, output: files.PathLike, dtype: str = "float32") -> None:
    directory = files.make_path(output)
    if not (files.is_empty(directory) or (directory / EXPORT_RECORD).exists()):
        raise UserError(f"{output} is not empty, and is not an export; choose a new directory")
    if store.load_shape(source).hidden_head:
        raise UserError(f"{source}: transformers has no two-layer reward head without remote code")
    model = store.load_model(source, dtype, devices=jax.local_devices(backend="cpu")[:1])
    spec, identity = model.spec, store.fingerprint_model(source)
    if (directory / EXPORT_RECORD).exists():
        earlier = files.read_json(directory / EXPORT_RECORD)
        if (earlier["source"], earlier["dtype"]) != (identity, dtype):
            raise UserError(f"{output} holds the export of another model; choose a new directory")
    record = {
        "format_version": store.FORMAT_VERSION,
        "objective": spec.objective,
        "classes": CLASS_NAMES.get(spec.shape.classes, ()),
        "layout": dataclasses.asdict(spec.layout),
        "source": identity,
        "dtype": dtype,
        "seen": sorted(spec.seen),
    }
    files.write_json(directory / EXPORT_RECORD, record)
    for name, content in spec.tokenizer.files.items():
        if name != "config.json":
            files.write_bytes(directory / name, content)
    sharded = spec.shape.parameters * np.dtype(dtype).itemsize > _SHARD_BYTES
    places: dict[str, str] = {}
    for number, shard in enumerate(_make_shards(model, dtype), 1):
        name = f"model-{number:05}.safetensors" if sharded else "model.safetensors"
        files.write_bytes(directory / name, safetensors.numpy.save(shard, {"format": "pt"}))
        places |= dict.fromkeys(shard, name)
    if sharded:
        files.write_json(
            directory / "model.safetensors.index.json", {"metadata": {}, "weight_map": places}
        )
    templates = jinja2.Environment(loader=jinja2.PackageLoader("prm.models", ""), trim_blocks=True)
    card = templates.get_template("card.md").render(
        **record, tokenizer_files=spec.tokenizer.files, literal=ascii
    )
    files.write_bytes(directory / "README.md", card.encode() + b"\n")
    files.write_json(
        directory / "config.json", _make_config(spec, dtype)
    )  # Last: loaders look for it.
