"""Our parameters under the names and in the layout of Hugging Face's `transformers`, and back."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping

import torch
from safetensors import SafetensorError, safe_open

from raykiln.errors import InputError
from raykiln.kinds.llm.model import Transformer
from raykiln.kinds.llm.shape import Shape
from raykiln.runs.store import Store

_MODULES = {
    "llama": {
        "embed_tokens": "model.embed_tokens",
        "final_norm": "model.norm",
        "layers": "model.layers",
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn.gate": "mlp.gate_proj",
        "ffn.up": "mlp.up_proj",
        "ffn.down": "mlp.down_proj",
    },
    "gpt2": {
        "embed_tokens": "transformer.wte",
        "embed_positions": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "layers": "transformer.h",
        "attention_norm": "ln_1",
        "attention.query": "attn.c_attn",
        "attention.key": "attn.c_attn",
        "attention.value": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn.up": "mlp.c_fc",
        "ffn.down": "mlp.c_proj",
    },
}


def _their_name(name: str, family: str) -> str:
    modules = _MODULES[family]
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)\.(\w+)", name):
        return f"{modules['layers']}.{layer[1]}.{modules[layer[2]]}.{layer[3]}"
    module, _, kind = name.partition(".")
    return f"{modules.get(module, module)}.{kind}"


def _pieces(model: Transformer) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """Each of their tensors as views of ours, to be joined along the last axis.

    Their GPT-2 stores a layer's matrices as [in, out], with the query, the key and the value side by side.
    """
    views: dict[str, list[torch.Tensor]] = {}
    for name, tensor in model.named_parameters():
        turned = model.shape.family == "gpt2" and name.startswith("layers") and tensor.ndim == 2
        views.setdefault(_their_name(name, model.shape.family), []).append(
            tensor.detach().T if turned else tensor.detach()
        )
    yield from views.items()


def their_weights(model: Transformer) -> dict[str, torch.Tensor]:
    weights = {name: torch.cat(views, dim=-1).contiguous() for name, views in _pieces(model)}
    if model.shape.family == "gpt2" and not model.shape.bias:
        with_bias = (name for name in list(weights) if ".h." in name or ".ln_f." in name)
        weights |= {name.replace(".weight", ".bias"): torch.zeros(weights[name].shape[-1]) for name in with_bias}
    return weights


def read_model(folder: Store, shape: Shape) -> Transformer:
    """From one safetensors file or several, in any precision."""
    model, readers = Transformer(shape, seed=None), _readers(folder)
    for name, views in _pieces(model):
        # The first GPT-2 models were saved without their head, and so without this prefix.
        read = readers.get(name) or readers.get(name.removeprefix("transformer."))
        size = (*views[0].shape[:-1], sum(view.shape[-1] for view in views))
        if read is None or (theirs := read()).shape != size:
            raise InputError(
                f"{folder} has no {name} of shape {list(size)}, which its config.json calls for. Fetch it again."
            )
        for view, values in zip(views, theirs.split([view.shape[-1] for view in views], dim=-1), strict=True):
            view.copy_(values)
    return model.eval()


def _readers(folder: Store) -> Mapping[str, Callable[[], torch.Tensor]]:
    names = [name for name in folder.names() if re.fullmatch(r"model.*\.safetensors", name)]
    if not names:
        raise InputError(f"{folder} has no model.safetensors. Pickled weights are not read: convert them.")
    try:
        files = [safe_open(folder.path(name), "pt") for name in names]
    except SafetensorError as error:
        raise InputError(f"A safetensors file in {folder} is damaged ({error}). Fetch it again.") from None
    return {key: functools.partial(file.get_tensor, key) for file in files for key in file.keys()}  # noqa: SIM118
