"""Reads Hugging Face checkpoints: Llama, Mistral, Qwen2 and Qwen3, and PRMs built on them."""

import atexit
import contextlib
import dataclasses
import datetime
import fnmatch
import functools
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from prm import files
from prm.data.tokenizer import PROBLEM, TOKENIZER_FILES, TextFormat, Tokenizer
from prm.errors import UserError
from prm.models.decoder import Params
from prm.models.huggingface_config import (
    QWEN_PRM,
    get_architecture,
    map_tensor_names,
    parse_model_config,
)
from prm.models.model import ModelMetadata
from prm.models.shape import ModelConfig

EXPORT_RECORD = "prm.json"
_CARRIED = (
    *TOKENIZER_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "generation_config.json", "config.json"),
)
TEXT_FILES = (*_CARRIED, EXPORT_RECORD)
_QWEN_PRM_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."


@functools.cache
def _download_files(source: str, patterns: tuple[str, ...]) -> Path:
    if files.is_remote(source):
        directory = Path(tempfile.mkdtemp(prefix="prm-model-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        for path in files.make_path(source).iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns):
                path.copy(directory / path.name)
        return directory
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or Path(source).parent.is_dir():
        raise UserError(f"{source}: no such model directory (a Hugging Face name is OWNER/MODEL)")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{source}: not a directory, and Hugging Face answered: {cause}") from None


def fetch_files(source: files.PathLike, *patterns: str) -> Path:
    """A local directory that has these files of the model."""
    directory = Path(source).expanduser()
    if not directory.is_dir():
        directory = _download_files(os.fspath(source), patterns)
    if not (directory / "config.json").exists():
        raise UserError(f"{source}: not a finished model: it has no model.json or config.json")
    return directory


def fetch_weights(source: files.PathLike) -> Path:
    return fetch_files(source, "config.json", "model*.safetensors*")


def list_weight_files(directory: Path) -> list[Path]:
    index = directory / "model.safetensors.index.json"
    if (directory / "model.safetensors").exists():
        return [directory / "model.safetensors"]
    if not index.exists():
        raise UserError(f"{directory}: no model.safetensors; other weight formats are not read")
    return [directory / name for name in sorted(set(files.read_json(index)["weight_map"].values()))]


def read_shape(directory: Path) -> ModelConfig:
    return parse_model_config(files.read_json(directory / "config.json"), str(directory))


def _get_token_text(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _render_chat_prompt(
    tokenizer: Tokenizer, settings: dict[str, Any], system: str = ""
) -> str | None:
    """The chat template, rendered once around a placeholder for the problem."""
    template: Any = tokenizer.files.get("chat_template.jinja", b"").decode()
    template = template or settings.get("chat_template")
    if isinstance(template, list):
        template = next((t["template"] for t in template if t["name"] == "default"), None)
    if not template:
        return None
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    turns = [("system", system)] * bool(system) + [("user", PROBLEM)]
    turns += [("assistant", "\0")] * bool(system)
    try:
        text = environment.from_string(
            re.sub(r"{%-? *(end)?generation *-?%}", "", template)
        ).render(
            messages=[{"role": role, "content": content} for role, content in turns],
            add_generation_prompt=not system,
            # Today's date in the prompt would change the samples from day to day.
            strftime_now=datetime.date(2024, 7, 26).strftime,
            **{
                name: _get_token_text(settings.get(name)) or ""
                for name in ("bos_token", "eos_token")
            },
        )
    except TemplateError as error:
        raise UserError(f"the model's chat template cannot be rendered: {error}") from None
    return text.partition("\0")[0]


def read_spec(directory: Path) -> ModelMetadata:
    shape = read_shape(directory)
    contents = {
        name: (directory / name).read_bytes() for name in _CARRIED if (directory / name).exists()
    }
    if not contents.keys() & set(TOKENIZER_FILES):
        raise UserError(f"{directory}: no tokenizer; expected one of {', '.join(TOKENIZER_FILES)}")
    tokenizer = Tokenizer(contents)
    if tokenizer.size > shape.vocabulary:
        sizes = f"{tokenizer.size} tokens, but vocab_size is {shape.vocabulary}"
        raise UserError(f"{directory}: the tokenizer has {sizes}")
    if (directory / EXPORT_RECORD).exists():
        record = files.read_json(directory / EXPORT_RECORD)
        layout = TextFormat(**record["layout"] | {"end_ids": tuple(record["layout"]["end_ids"])})
        return ModelMetadata(
            shape, tokenizer, layout, record["objective"], frozenset(record["seen"])
        )

    config, generation, settings = (
        json.loads(contents.get(f"{name}config.json", "{}"))
        for name in ("", "generation_", "tokenizer_")
    )
    bos, eos = (
        tokenizer.special_tokens.get(_get_token_text(settings.get(name)) or "")
        for name in ("bos_token", "eos_token")
    )
    ends = [eos, *np.hstack([generation.get("eos_token_id"), config.get("eos_token_id")])]
    layout = TextFormat(
        start_id=None if settings.get("add_bos_token") is False else tokenizer.start_id,
        end_ids=tuple(dict.fromkeys(int(end) for end in ends if end is not None)),
    )
    changes: dict[str, Any] = {}
    if get_architecture(config) == QWEN_PRM:
        prompt = _render_chat_prompt(tokenizer, settings, _QWEN_PRM_SYSTEM)
        if prompt is None or len(tokenizer.encode_markup("<extra_0>")) != 1:
            raise UserError(f"{directory}: {QWEN_PRM} needs its chat template and <extra_0> token")
        changes = {"prompt": prompt, "separator": "<extra_0>"}
    elif shape.classes:  # As TRL's PRMTrainer lays out its rows by default.
        changes = {"separator": "\n", "start_id": bos}
    elif prompt := _render_chat_prompt(tokenizer, settings):
        changes = {"prompt": prompt}
    layout = dataclasses.replace(layout, **changes, separator_after_prompt=not changes)
    return ModelMetadata(shape, tokenizer, layout, "prm" if shape.classes else "lm")


def read_weights(
    source: files.PathLike, shape: ModelConfig, wanted: dict[str, jax.ShapeDtypeStruct]
) -> Params:
    """Reads only each device's own slice of each tensor."""
    directory, names = fetch_weights(source), map_tensor_names(shape)
    with contextlib.ExitStack() as stack:
        tensors: dict[str, Any] = {}
        for path in list_weight_files(directory):
            try:
                shard = stack.enter_context(safe_open(path, "numpy"))
            except SafetensorError as error:
                raise UserError(f"{path}: damaged safetensors file: {error}") from None
            tensors |= {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
        _check_tensors(source, shape, tensors)
        order = _get_class_order(files.read_json(directory / "config.json"), shape.classes)

        def read(name: str, index: tuple[slice, ...]) -> np.ndarray:
            stored, transposed = names[name]
            stacked = name.startswith("layers/")
            part = index[stacked:][:: -1 if transposed else 1]
            slices = [tensors[one][part] for one in stored]
            array = np.stack(
                [s.T if transposed else s for s in slices],
                dtype=wanted[name].dtype,
                casting="unsafe",
            )
            array = array if stacked else array[0]
            return array[..., order] if name in ("head", "head_bias") else array

        return {
            name: jax.make_array_from_callback(a.shape, a.sharding, functools.partial(read, name))
            for name, a in wanted.items()
        }


def _get_class_order(config: dict[str, Any], classes: int) -> list[int]:
    """From worst to best, as far as the labels' names tell."""
    names = [str((config.get("id2label") or {}).get(str(i))).lower() for i in range(classes)]
    good = ("positive", "good", "correct", "true", "+", "+1")
    bad = ("negative", "bad", "incorrect", "wrong", "false", "-", "-1")
    return sorted(range(classes), key=lambda i: (names[i] in good) - (names[i] in bad))


def _check_tensors(source: files.PathLike, shape: ModelConfig, tensors: dict[str, Any]) -> None:
    expected: dict[str, tuple[int, ...]] = {}
    for name, (stored, transposed) in map_tensor_names(shape).items():
        sizes = shape.sizes()[name][name.startswith("layers/") :]
        expected |= dict.fromkeys(stored, sizes[::-1] if transposed else sizes)
    for name, size in expected.items():
        if name not in tensors:
            raise UserError(f"{source}: tensor {name} is missing")
        found = tuple(tensors[name].get_shape()), tensors[name].get_dtype()
        if found[0] != size or found[1] not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"{source}: tensor {name} is {found[1]} {found[0]}, not float {size}")
    for name in sorted(tensors.keys() - expected.keys()):
        if name.endswith("rotary_emb.inv_freq"):  # Derived from the config.
            continue
        if name == "lm_head.weight" and (
            shape.classes
            or np.array_equal(tensors[name][:], tensors["model.embed_tokens.weight"][:])
        ):
            continue
        raise UserError(f"{source}: tensor {name} is not implemented, and would go unused")
