"""A decoder's dimensions and the table of its weights. Needs no JAX."""

import dataclasses
import math

MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    context: int
    norm_epsilon: float = 1e-5
    rope_base: float = 10_000.0
    rope_scaling: tuple[tuple[str, str | float], ...] = ()
    biased: tuple[str, ...] = ()  # Which of MATRICES have a bias.
    head_norm: bool = False  # Qwen3 normalises each query and key.
    tied: bool = False
    classes: int = 0  # 0 for a language model.
    hidden_head: bool = False  # Qwen2.5-Math-PRM's head has two layers.
    lora_rank: int = 0

    def weights(self) -> dict[str, tuple[tuple[str, int], ...]]:
        """Every weight's axes, as (name, size). The decoder, the mesh and the loaders read this."""
        width, mlp = ("width", self.width), ("mlp", self.mlp_width)
        heads = ("heads", self.heads * self.head_width)
        kv_heads = ("heads", self.kv_heads * self.head_width)
        vocabulary, rank = ("vocabulary", self.vocabulary), ("rank", self.lora_rank)
        layer: dict[str, tuple[tuple[str, int], ...]] = {
            "attention_norm": (width,),
            "query": (width, heads),
            "key": (width, kv_heads),
            "value": (width, kv_heads),
            "output": (heads, width),
            "mlp_norm": (width,),
            "gate": (width, mlp),
            "up": (width, mlp),
            "down": (mlp, width),
        }
        layer |= {f"{name}_bias": layer[name][1:] for name in self.biased}
        if self.head_norm:
            layer |= dict.fromkeys(["query_norm", "key_norm"], (("head", self.head_width),))
        for name in MATRICES if self.lora_rank else ():
            inputs, outputs = layer[name]
            layer |= {f"{name}_lora_a": (inputs, rank), f"{name}_lora_b": (rank, outputs)}
        table = {f"layers/{k}": (("layers", self.layers), *axes) for k, axes in layer.items()}
        table |= {"embedding": (vocabulary, width), "final_norm": (width,)}
        if self.classes:
            classes = ("classes", self.classes)
            table |= {"head": (width, classes), "head_bias": (classes,)}
        elif not self.tied:
            table["unembedding"] = (vocabulary, width)
        if self.hidden_head:
            table |= {"head_hidden": (width, ("mlp", self.width)), "head_hidden_bias": (width,)}
        return table

    def sizes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(size for _, size in axes) for name, axes in self.weights().items()}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.sizes().values()))

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_width
