"""The shape of a decoder-only transformer, and the sizes that follow from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Family = Literal["llama", "gpt2"]

SHAPE_FILE = "shape.json"
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 27}
"""The most that the loss holds at once, unless that is fewer than `FEWEST_CHUNK_ROWS` tokens'."""
FEWEST_CHUNK_ROWS = 256
LONGEST_UNFUSED_CONTEXT = 512
"""Up to here, training on a CPU forms the attention matrix."""
ATTENTION_ROWS = 64
"""It does so for this many queries at a time, each time only as far as their last key."""
PROBE_TOKENS = 1024
"""In one batch that measures sharpness."""
LARGEST = {
    "layers": 4096,
    "heads": 4096,
    "kv_heads": 4096,
    "width": 131_072,
    "ffn": 1_000_000,
    "context": 20_000_000,
    "vocab": 20_000_000,
}
"""The largest sizes that are taken, by field. Each lies far above any model that has been published."""
MOST_NEW_TOKENS = 1_000_000


def _preset(family: Family, layers: int, heads: int, width: int, ffn: int, **more: int) -> dict[str, Any]:
    shape = {"family": family, "layers": layers, "heads": heads, "width": width, "ffn": ffn}
    return {**shape, "context": 1024, "pad_vocab": 64, **more}


PRESETS = {
    "gpt2-0.12b": _preset("gpt2", layers=12, heads=12, width=768, ffn=3072),
    "llama-0.13b": _preset("llama", layers=6, heads=12, width=768, ffn=3072),
    "llama-0.25b": _preset("llama", layers=8, heads=16, width=1024, ffn=4096),
    "llama-0.5b": _preset("llama", layers=15, heads=20, width=1280, ffn=5120),
    "llama-0.75b": _preset("llama", layers=13, heads=26, width=1664, ffn=6656),
    "llama-1.1b": _preset("llama", layers=22, heads=32, width=2048, ffn=5632, kv_heads=4),
}
"""The models of Wang et al. (2025), named for their size with GPT-2's vocabulary."""


@dataclass(frozen=True)
class Shape:
    family: str
    vocab: int
    layers: int
    heads: int
    kv_heads: int
    width: int
    ffn: int
    context: int
    bias: bool = False
    tie_embeddings: bool = False
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5
    rope_scaling: dict[str, Any] | None = field(default=None, hash=False)
    """As in Hugging Face's config.json, with the defaults that depend on other keys filled in."""

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def hidden_weights(self) -> int:
        """Those in the layers' matrices."""
        attention = 2 * self.width * (self.heads + self.kv_heads) * self.head_width
        return self.layers * (attention + (3 if self.family == "llama" else 2) * self.width * self.ffn)

    def parameters(self) -> int:
        norms = (2 * self.layers + 1) * self.width
        embeddings = self.vocab * self.width * (1 if self.tie_embeddings else 2)
        positions = self.context * self.width if self.family == "gpt2" else 0
        layer_biases = 3 * self.width + 2 * self.kv_heads * self.head_width + self.ffn
        biases = self.layers * layer_biases + norms if self.bias else 0
        return self.hidden_weights() + norms + embeddings + positions + biases

    def flops_per_token(self, context: int) -> int:
        """Forward and backward, in windows of `context` tokens."""
        products = self.hidden_weights() + self.vocab * self.width
        return 6 * products + 12 * self.layers * self.width * context


@dataclass(frozen=True, kw_only=True)
class AnyShape(Shape):
    """Of a model that `transformers` computes. `family` is its type, and `ffn` the width that a token goes through."""

    total: int
    trained: int
    used_matrices: int
    """The weights in the layers' matrices, of a mixture's experts only those that one token uses."""
    own_head_width: int
    active_experts: int
    holds_logits: bool
    """Whether it changes its logits after the head's product, so that they are needed whole."""
    has_expert_modules: bool
    """Whether each expert is a module, which a step may leave unused."""
    bf16_weights: int = 0
    """Those of the linear layers, if the model's files have them in bf16. Frozen, they can stay so."""
    blocks: dict[str, str] = field(default_factory=dict, hash=False)
    """The names of each block type's parameters."""

    @property
    def head_width(self) -> int:
        return self.own_head_width

    def hidden_weights(self) -> int:
        return self.used_matrices

    def parameters(self) -> int:
        return self.total
