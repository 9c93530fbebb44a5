"""Loads ml-collections configs, and applies `--config.KEY=VALUE` overrides."""

import ast
import dataclasses
import importlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from prm import configs
from prm.config_schema import check_keys, format_unknown_key, parse_config
from prm.errors import UserError
from prm.terminal import expand_newlines

ConfigValues = dict[str, Any]  # A config as nested dicts, as `config.json` stores it.
_CONFIGS = Path(configs.__file__).parent
_MODEL_KEYS = {"model", "labelling_model", "base", "generator", "teacher", "selector"}
_INPUT_KEYS = {
    *_MODEL_KEYS,
    *("data", "validation", "exclude", "calibration", "labels"),
    *("train_problems", "test_problems", "train_pool", "test_pool", "pool_path"),
}


def list_config_names() -> list[str]:
    return sorted(
        p.stem for p in _CONFIGS.glob("*.py") if p.stem not in ("__init__", "common", "shapes")
    )


def load_config(spec: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    """`spec` is NAME_OR_FILE[:VARIANT]."""
    name, _, variant = spec.partition(":")
    path = _CONFIGS / f"{name}.py" if name in list_config_names() else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name}: no such config; give a file, or {', '.join(list_config_names())}")
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"{name} has no variants")
        config = get_config(variant) if variant else get_config()
        config.lock()
    except UserError:
        raise
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        cause = " ".join(str(error).split())
        raise UserError(f"{path}:{line}: {type(error).__name__}: {cause}") from None
    try:
        check_keys(config.to_dict())
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    parse_config(apply_overrides(config, overrides or {}).to_dict())
    if overrides and config.get("preset"):
        config.explicit_keys = tuple(overrides)
    return config


def flatten_config(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, ConfigDict | dict):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def set_nested(values: ConfigValues, dotted_key: str, value: object) -> None:
    *parents, leaf = dotted_key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
    values[leaf] = value


def apply_overrides(config: ConfigDict, overrides: Mapping[str, str]) -> ConfigDict:
    keys = [key for key, _ in flatten_config(config)]
    for key, text in overrides.items():
        if key not in keys:
            raise UserError(format_unknown_key(key, keys))
        *parents, leaf = key.split(".")
        section = config[".".join(parents)] if parents else config
        kind = section.get_type(leaf)
        try:
            section[leaf] = _parse_value(text, kind, section[leaf], leaf)
        except ValueError, SyntaxError, TypeError, KeyError:
            raise UserError(f"config key {key} needs a {kind.__name__}, not {text!r}") from None
    return config


def _parse_value(text: str, kind: type, current: Any, key: str) -> Any:
    if kind is str:
        return expand_newlines(text) if key == "separator" else text
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if kind not in (tuple, list):
        return None if current is None and text == "None" else kind(text)
    if key == "stop" and not re.fullmatch(r"[(\[]\s*(['\"].*)?[)\]]", text, re.DOTALL):
        return kind([expand_newlines(text)])  # Its commas and spaces are part of it.
    if text.startswith(("(", "[")):
        value = ast.literal_eval(text)
        items = value if isinstance(value, tuple | list) else [value]
    else:
        items = [item.strip() for item in text.split(",") if item.strip()]
    is_numeric = key == "sizes" or (current and isinstance(current[0], int))
    return kind(int(str(item)) if is_numeric else str(item) for item in items)


def is_model_key(key: str) -> bool:
    return key.rpartition(".")[2] in _MODEL_KEYS


def list_input_paths(config: ConfigDict | ConfigValues) -> dict[str, str]:
    """The data and the models that a config uses, by key."""
    paths: dict[str, Any] = {}
    for key, value in flatten_config(config):
        if key.rpartition(".")[2] in _INPUT_KEYS and isinstance(value, str | tuple | list):
            several = {f"{key}[{i}]": item for i, item in enumerate(value)}
            paths |= {key: value} if isinstance(value, str) else several
    pools = [split for split in ("train", "test") if config.get(f"{split}_pool")]
    unused = [f"{split}_problems" for split in pools] + ["generator"] * (len(pools) == 2)
    unused += ["teacher_training."] * bool(config.get("teacher"))
    return {k: path for k, path in paths.items() if path and not k.startswith(tuple(unused))}


def build_dataclass(kind: type, section: ConfigDict, **changes: Any) -> Any:
    """The dataclass that a section of a config describes."""
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := [key for key in section if key not in known]:
        raise UserError(f"unknown config key {unknown[0]}; the keys are {', '.join(known)}")
    return kind(**section.to_dict() | changes)


def import_function(name: str) -> Callable[..., Any]:
    """Finds `module:function`, looking in the working directory too."""
    module, _, function = name.partition(":")
    if "" not in sys.path:
        sys.path.append("")
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"{name}: expected module:function, but {error}") from None
