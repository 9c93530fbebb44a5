"""The shapes of the models that the configs name, so that their plans need no network."""

import functools

from prm.models.shape import ModelConfig

_make_qwen_config = functools.partial(
    ModelConfig, layers=28, head_width=128, context=4096, biased=("query", "key", "value")
)
KNOWN_SHAPES = {
    "Qwen/Qwen2.5-Math-7B": _make_qwen_config(
        vocabulary=152_064, width=3584, heads=28, kv_heads=4, mlp_width=18_944
    ),
    "Qwen/Qwen2.5-Math-1.5B": _make_qwen_config(
        vocabulary=151_936, width=1536, heads=12, kv_heads=2, mlp_width=8960, tied=True
    ),
}
