"""A model as a folder for `AutoModelForCausalLM` and `AutoTokenizer`, with their names and layout, and back."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from raykiln.engines.gradient.trained import write_weights
from raykiln.errors import InputError
from raykiln.kinds.llm.hf.config import config_of
from raykiln.kinds.llm.hf.conventions import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    Conventions,
    as_ids,
)
from raykiln.kinds.llm.hf.screening import Allowed, weight_files
from raykiln.kinds.llm.hf.tokenizer import end_of_text, first_known, start_tokens, vocab_size
from raykiln.kinds.llm.model.shape import Shape
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.storage.store import Store

_PRECISIONS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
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
_OF_THE_SOURCE_FOLDER = ("auto_map", "name_or_path", "backend", "_from_model_config", "transformers_version")


def _their_name(name: str, family: str) -> str:
    modules = _MODULES[family]
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)\.(\w+)", name):
        return f"{modules['layers']}.{layer[1]}.{modules[layer[2]]}.{layer[3]}"
    module, _, kind = name.partition(".")
    return f"{modules.get(module, module)}.{kind}"


def _pieces(model: Transformer) -> dict[str, dict[str, torch.Tensor]]:
    """Each of their tensors as views of ours, by our names, to be joined along the last axis.

    Their GPT-2 stores a layer's matrices as [in, out], with the query, the key and the value side by side.
    """
    views: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in model.named_parameters():
        view = (tensor.T if _is_turned(name, tensor, model.shape) else tensor).detach()
        views.setdefault(_their_name(name, model.shape.family), {})[name] = view
    return views


def _is_turned(name: str, tensor: torch.Tensor, shape: Shape) -> bool:
    return shape.family == "gpt2" and name.startswith("layers") and tensor.ndim == 2


def their_weights(model: Transformer) -> dict[str, torch.Tensor]:
    weights = {name: torch.cat([*views.values()], dim=-1).contiguous() for name, views in _pieces(model).items()}
    if model.shape.family == "gpt2" and not model.shape.bias:
        with_bias = (name for name in list(weights) if ".h." in name or ".ln_f." in name)
        weights |= {name.replace(".weight", ".bias"): torch.zeros(weights[name].shape[-1]) for name in with_bias}
    return weights


def read_model(folder: Store, shape: Shape) -> Transformer:
    saved = SavedModel(folder, shape)
    model = Transformer(shape, seed=None)
    for tensor, values in zip(model.parameters(), saved.in_turn(saved.outline), strict=True):
        tensor.data = values
    return model.eval()


class SavedModel:
    """The weights in one safetensors file or several, in any precision, as our parameters."""

    def __init__(self, folder: Store, shape: Shape) -> None:
        self._folder, self._shape = folder, shape
        self._paths, stored = _files_by_tensor(folder)
        # Memory for the model is taken only once the files are known to be about its size.
        if 2 * stored < shape.parameters():
            found = f"{stored:,} weights, and its config.json calls for {shape.parameters():,}"
            raise InputError(f"{folder} has {found}. Fetch it again.")
        model = Transformer(shape, hollow=True)
        self.outline: dict[str, torch.Tensor] = dict(model.named_parameters())
        self._pieces = _pieces(model)

    def in_turn(self, names: Iterable[str]) -> Iterator[torch.Tensor]:
        for name in names:
            views = self._pieces[their_name := _their_name(name, self._shape.family)]
            widths = [view.shape[-1] for view in views.values()]
            theirs = self._read(their_name, (*views[name].shape[:-1], sum(widths)))
            ours = theirs.split(widths, dim=-1)[list(views).index(name)]
            yield torch.empty(self.outline[name].shape).copy_(ours.T if _is_turned(name, ours, self._shape) else ours)

    def _read(self, name: str, size: tuple[int, ...]) -> torch.Tensor:
        # Some models, such as the first GPT-2, were saved without their head, and so without the prefix.
        folder, spellings = self._folder, [name, name.partition(".")[2]]
        spellings += ["lm_head.weight"] * (
            self._shape.tie_embeddings and name.endswith(("wte.weight", "tokens.weight"))
        )
        # Each is opened anew, as an open file keeps in memory all that was read from it.
        found_as = [safe_open(self._paths[each], "pt").get_tensor(each) for each in spellings if each in self._paths]
        if not found_as or (theirs := found_as[0]).shape != size:
            raise InputError(
                f"{folder} has no {name} of shape {list(size)}, which its config.json calls for. Fetch it again."
            )
        if theirs.dtype not in _PRECISIONS:
            raise InputError(f"{folder} holds {name} as {theirs.dtype}. Give a model that is not quantised.")
        if not all(torch.equal(theirs, other) for other in found_as[1:]):
            advice = "Set tie_word_embeddings to false in its config.json."
            raise InputError(f"{folder} ties its output head to {name}, yet holds another one. {advice}")
        return theirs


def _files_by_tensor(folder: Store) -> tuple[dict[str, Path], int]:
    """And the number of weights."""
    names = [name for name in weight_files(folder, Allowed()) if name != INDEX_FILE]
    try:
        files = {folder.path(name): safe_open(folder.path(name), "pt") for name in names}
    except SafetensorError as error:
        raise InputError(f"A safetensors file in {folder} is damaged ({error}). Fetch it again.") from None
    paths = {key: path for path, file in files.items() for key in file.keys()}  # noqa: SIM118
    return paths, sum(math.prod(files[path].get_slice(key).get_shape()) for key, path in paths.items())


def write_folder(target: Store, model: Transformer, tokenizer: Tokenizer | None, conventions: Conventions) -> None:
    write_weights(target, their_weights(model))
    write_description(target, config_of(model.shape), model.shape, tokenizer, conventions)


def write_description(
    target: Store, config: dict[str, Any], shape: Shape, tokenizer: Tokenizer | None, conventions: Conventions
) -> None:
    """All the files but the weights."""
    found = _special_ids(tokenizer, conventions) if tokenizer else dict.fromkeys(("bos_token_id", "eos_token_id"))
    ids = found | _given(conventions.ids)
    target.write_json(CONFIG_FILE, config | ids)
    generation = ids | _given(conventions.generation)
    # The rows that pad the vocabulary stand for no text.
    if tokenizer and (padding := range(vocab_size(tokenizer), shape.vocab)):
        generation["suppress_tokens"] = sorted({*as_ids(generation.get("suppress_tokens")), *padding})
    target.write_json(GENERATION_FILE, generation)
    if tokenizer is None:
        return
    target.write(TOKENIZER_FILE, tokenizer.to_str().encode())
    marks = {key.removesuffix("_id"): tokenizer.id_to_token(each) for key, each in found.items() if each is not None}
    usual = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    own = {key: value for key, value in conventions.tokenizer.items() if key not in _OF_THE_SOURCE_FOLDER}
    # Any other class would rebuild the tokenizer in its own way, and not use the one that the model was trained with.
    fixed = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": shape.context}
    target.write_json(TOKENIZER_CONFIG_FILE, usual | marks | own | fixed)


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None and key not in _OF_THE_SOURCE_FOLDER}


def _special_ids(tokenizer: Tokenizer, conventions: Conventions) -> dict[str, int | None]:
    """With no start token of its own, a text starts where the one before it ended."""
    named, end = conventions.special_tokens().get("bos_token"), end_of_text(tokenizer, conventions)
    starts = [tokenizer.token_to_id(named) if named else None, *start_tokens(tokenizer)]
    starts += [*conventions.model_ids("bos_token_id"), end]
    return {"bos_token_id": first_known(tokenizer, starts), "eos_token_id": end}
