"""How Hugging Face's settings and tensor names correspond to a Shape."""

import re
from typing import Any

from prm.errors import UserError
from prm.models.shape import ModelConfig

QWEN_PRM = "Qwen2ForProcessRewardModel"
FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
SIZES = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
QKV, MLP = ("query", "key", "value"), ("gate", "up", "down")
_ONLY_VALUE = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_causal": True,
}
_ORIGINAL = "original_max_position_embeddings"
_ROPE_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "yarn": {"factor", "beta_fast", "beta_slow", "attention_factor", _ORIGINAL},
}
_MODULES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    **{name: f"self_attn.{name[0]}_proj" for name in (*QKV, "output")},
    **{name: f"mlp.{name}_proj" for name in MLP},
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "unembedding": "lm_head",
    "head": "score",
    "head_hidden": "score.0",
}


def get_architecture(config: dict[str, Any]) -> str:
    family = FAMILIES.get(config.get("model_type", ""), config.get("model_type"))
    return (config.get("architectures") or [f"{family}ForCausalLM"])[0]


def _parse_rope(config: dict[str, Any], source: str) -> dict[str, Any]:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {name: value for name, value in given.items() if value is not None}
    base = rope.pop("rope_theta", config.get("rope_theta", 10_000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in _ROPE_SETTINGS:
        raise UserError(f"{source}: rope scaling of type {kind!r} is not implemented")
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    if unknown := sorted(rope.keys() - _ROPE_SETTINGS[kind]):
        raise UserError(f"{source}: rope setting {unknown[0]} is not implemented")
    scaling = () if kind == "default" else tuple(sorted((rope | {"rope_type": kind}).items()))
    return {"rope_base": float(base), "rope_scaling": scaling}


def _get_context_length(config: dict[str, Any]) -> int:
    """Sliding attention equals full attention up to its window, so the context ends there."""
    context = config.get("max_position_embeddings", 2048)
    window = config.get("sliding_window", 4096)
    slides = config["model_type"] == "mistral" or config.get("use_sliding_window")
    return min(context, window) if slides and window else context


def parse_model_config(config: dict[str, Any], source: str) -> ModelConfig:
    name, family = get_architecture(config), config.get("model_type", "")
    heads_pattern = "For(CausalLM|TokenClassification)"
    if family not in FAMILIES or not (
        name == QWEN_PRM or re.fullmatch(FAMILIES[family] + heads_pattern, name)
    ):
        known = ", ".join(FAMILIES.values())
        raise UserError(f"{source}: {name} (model_type {family}) is not implemented; use {known}")
    for setting, value in _ONLY_VALUE.items():
        if config.get(setting) not in (None, value):
            raise UserError(f"{source}: {setting} = {config[setting]!r:.60} is not implemented")
    if missing := [setting for setting in SIZES.values() if setting not in config]:
        raise UserError(f"{source}: config.json lacks {missing[0]}")
    classes = 0
    if not name.endswith("CausalLM"):
        classes = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if classes not in (2, 3):
            raise UserError(f"{source}: num_labels = {classes} is not implemented; use 2 or 3")
    biased: tuple[str, ...] = QKV if family == "qwen2" else ()
    if family in ("llama", "qwen3") and config.get("attention_bias"):
        biased = (*QKV, "output")
    if family == "llama" and config.get("mlp_bias"):
        biased += MLP
    sizes = {field: config[setting] for field, setting in SIZES.items()}
    head_width = 128 if family == "qwen3" else sizes["width"] // sizes["heads"]
    return ModelConfig(
        **sizes,
        **_parse_rope(config, source),
        kv_heads=config.get("num_key_value_heads") or sizes["heads"],
        head_width=config.get("head_dim") or head_width,
        context=_get_context_length(config),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        biased=biased,
        head_norm=family == "qwen3",
        tied=config.get("tie_word_embeddings", False),
        classes=classes,
        hidden_head=name == QWEN_PRM,
    )


def map_tensor_names(shape: ModelConfig) -> dict[str, tuple[list[str], bool]]:
    """For each weight: its tensors (one per layer), and whether they are stored transposed."""
    names = {}
    for weight, sizes in shape.sizes().items():
        stacked, is_bias = weight.startswith("layers/"), weight.endswith("_bias")
        module = _MODULES[weight.removeprefix("layers/").removesuffix("_bias")]
        module = "score.2" if module == "score" and shape.hidden_head else module
        prefixes = [f"model.layers.{i}." for i in range(shape.layers)] if stacked else [""]
        stored = [f"{prefix}{module}.{'bias' if is_bias else 'weight'}" for prefix in prefixes]
        names[weight] = stored, len(sizes) - stacked == 2 and not weight.endswith("embedding")
    return names
