"""A tiny random model of any architecture, for `raykiln.testing`."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from raykiln.kinds.llm.hf import auto
from raykiln.kinds.llm.hf.conventions import GENERATION_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from raykiln.kinds.llm.hf.screening import Allowed
from raykiln.kinds.llm.hf.tokenizer import END_OF_TEXT, fixed_tokenizer
from raykiln.storage.store import Store

_TEMPLATE = (
    "{% for each in messages %}<|turn|>{{ each.role }}\n{{ each.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}{% endif %}"
)
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}


def write_tiny_base(folder: Path, model_type: str = "llama", **config: Any) -> str:
    """Its tokens are the 256 bytes, the end of a text, and the start and the end of a turn."""
    tokenizer, store = fixed_tokenizer("bytes")[0], Store(folder)
    tokenizer.add_special_tokens([END_OF_TEXT, "<|turn|>", "<|end|>"])
    usual = AutoConfig.for_model(model_type)
    derived = {key for key in _SIZES if isinstance(getattr(type(usual), key, None), property)}
    sizes = {key: value for key, value in _SIZES.items() if hasattr(usual, key) and key not in derived}
    ids = {"vocab_size": 264, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    AutoConfig.for_model(model_type, **sizes | ids | config).save_pretrained(folder)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        network = auto.new_network(store, Allowed())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, "chat_template": _TEMPLATE}
    description = {
        TOKENIZER_FILE: tokenizer.to_str(),
        TOKENIZER_CONFIG_FILE: json.dumps(settings),
        GENERATION_FILE: json.dumps({"eos_token_id": [256, 258]}),
    }
    auto.save_network(network, {name: text.encode() for name, text in description.items()}, store)
    return str(folder)
