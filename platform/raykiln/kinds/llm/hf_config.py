"""A shape as Hugging Face's `config.json`, and back."""

from collections.abc import Mapping
from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.llm.shape import Shape
from raykiln.runs.store import Store

CONFIG_FILE = "config.json"

_KEYS = {
    "llama": {
        "vocab": "vocab_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "width": "hidden_size",
        "ffn": "intermediate_size",
        "context": "max_position_embeddings",
        "tie_embeddings": "tie_word_embeddings",
        "norm_eps": "rms_norm_eps",
        "rope_base": "rope_theta",
    },
    "gpt2": {
        "vocab": "vocab_size",
        "layers": "n_layer",
        "heads": "n_head",
        "width": "n_embd",
        "ffn": "n_inner",
        "context": "n_positions",
        "tie_embeddings": "tie_word_embeddings",
        "norm_eps": "layer_norm_epsilon",
    },
}
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": {"hidden_act": ("silu",), "attention_bias": (False,), "mlp_bias": (False,)},
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
}


def config_of(shape: Shape, end_of_text: int | None) -> dict[str, Any]:
    family = shape.family
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM" if family == "llama" else "GPT2LMHeadModel"],
        "model_type": family,
    }
    config |= {theirs: getattr(shape, ours) for ours, theirs in _KEYS[family].items()}
    config |= {key: values[0] for key, values in _FIXED[family].items()}
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop") if family == "gpt2" else (), 0.0)
    return {**config, **dropouts, "dtype": "float32", "bos_token_id": end_of_text, "eos_token_id": end_of_text}


def read_shape(folder: Store) -> Shape:
    try:
        return _shape_of(folder.read_json(CONFIG_FILE))
    except (ValueError, TypeError, AttributeError, IsADirectoryError) as error:
        found = error if type(error) is ValueError else "is damaged or incomplete"
        raise InputError(f"{folder / CONFIG_FILE} {found}. Give a plain GPT-2 or LLaMA model.") from None


def _shape_of(config: Mapping[str, Any]) -> Shape:
    if (family := config.get("model_type")) not in _KEYS:
        raise ValueError(f"describes a model of type {family!r}")
    for key, values in _FIXED[family].items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"sets {key} to {config[key]!r}")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise ValueError(f"scales RoPE by the rule {scaling!r}")
    given: dict[str, Any] = {ours: {**config, **rope}.get(theirs) for ours, theirs in _KEYS[family].items()}
    usual = (
        {"tie_embeddings": True, "bias": True, "ffn": 4 * given["width"]} if family == "gpt2" else {"norm_eps": 1e-6}
    )
    found = {"kv_heads": given["heads"], **usual} | {key: value for key, value in given.items() if value is not None}
    for key, value in found.items():
        wanted = {"tie_embeddings": (bool,), "bias": (bool,), "norm_eps": (float, int), "rope_base": (float, int)}
        if type(value) not in wanted.get(key, (int,)) or (type(value) is not bool and value <= 0):
            raise ValueError(f"sets {_KEYS[family].get(key, key)} to {value!r}")
    shape = Shape(family, **found)
    if shape.width % shape.heads or shape.heads % shape.kv_heads:
        raise ValueError("has a number of heads that does not divide its width")
    if config.get("head_dim") not in (None, shape.head_width):
        raise ValueError(f"has heads of width {config['head_dim']}, which do not add up to its own")
    return shape
