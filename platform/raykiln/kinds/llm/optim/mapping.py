"""Find the block type of each parameter of any architecture, from its module's name, class and place."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from raykiln.errors import InputError, suggest
from raykiln.kinds.llm.model.fused import Fused
from raykiln.kinds.llm.model.shape import AnyShape
from raykiln.kinds.llm.optim.settings import BlockNames

_FUSED = {
    **dict.fromkeys(("qkv_proj", "qkv", "c_attn", "Wqkv", "W_pack", "att_proj"), "qkv"),
    **dict.fromkeys(("query_key_value", "wqkv"), "qkv_by_head"),
}
_QUERY_OR_KEY = re.compile(r"(^|_)(w?[qk]|qk|query|key|receptance|kv_a)(_|$)")
_ATTENTION = re.compile("attention|attn|mla$", re.IGNORECASE)
_FEED_FORWARD = re.compile("mlp|moe|ffn|feed_?forward|expert", re.IGNORECASE)
_ADAPTER = re.compile(r"\.(base_layer|lora_[AB]\.default)(?=\.|$)")
_CODEGEN_GROUPS = 4


def fused_layouts(network: Any, shape: AnyShape, given: BlockNames) -> dict[str, Fused]:
    """Of the layers that hold several block types, or whose weight is turned."""
    found = {}
    for name, module in network.get_decoder().named_modules(prefix=decoder_name(network)):
        if (turned := hasattr(module, "nf")) or isinstance(module, nn.Linear):
            rows, asked = module.weight.shape[turned], _asked(name, given)
            layout = _layout(asked or _usual_form(name, network.config), rows, shape, network.config.get_text_config())
            if asked and asked.startswith("qkv") and not layout:
                problem = f"{name} has {rows} outputs, which are not {shape.heads} heads of width {shape.head_width}"
                raise InputError.at(f"optimizer.blocks.{asked}", f"{problem} and their keys and values. Remove it.")
            if layout or turned:
                found[name] = Fused(*(layout or (1, {"whole": rows})), turned)
    return found


def decoder_name(network: Any) -> str:
    decoder = network.get_decoder()
    return str(next(name for name, module in network.named_modules() if module is decoder))


def _usual_form(name: str, config: Any) -> str:
    leaf = name.rpartition(".")[2]
    special = {("gpt_bigcode", "c_attn"): "qkv_by_head", ("codegen", "qkv_proj"): "codegen"}
    return special.get((config.model_type, leaf)) or _FUSED.get(leaf, leaf)


def _layout(form: str, rows: int, shape: AnyShape, config: Any) -> tuple[int, dict[str, int]] | None:
    if form == "kv_b_proj" and (key := getattr(config, "qk_nope_head_dim", 0)):  # Of latent attention.
        return shape.heads, {"key": key, "value": rows // shape.heads - key}
    queries = shape.heads * shape.head_width
    kv_heads, rest = divmod(rows - queries, 2 * shape.head_width)
    if form not in ("qkv", "qkv_by_head", "codegen") or rest or kv_heads < 1 or shape.heads % kv_heads:
        return None
    groups = {"qkv": 1, "qkv_by_head": kv_heads, "codegen": _CODEGEN_GROUPS}[form]
    sizes = {"query": queries // groups} | dict.fromkeys(("key", "value"), kv_heads * shape.head_width // groups)
    return groups, {part: sizes[part] for part in (("query", "value", "key") if form == "codegen" else sizes)}


def _asked(name: str, given: BlockNames) -> str | None:
    return next((block for block, patterns in given if any(_matches(name, each) for each in patterns)), None)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{_ADAPTER.sub('', name)}.", f"*.{pattern}.*")


def find_blocks(network: Any, given: BlockNames) -> dict[str, str]:
    """By parameter, in a network whose fused layers are split, or have adapters."""
    names = [name for name, _ in network.named_parameters()]
    for block, patterns in given:
        if unused := [each for each in patterns if not any(_matches(name, each) for name in names)]:
            hint = suggest(unused[0], sorted(set(map(short_name, names))))
            raise InputError.at(f"optimizer.blocks.{block}", f"{unused[0]!r} matches no parameter. {hint}")
    asked = {name: own for name in names if (own := _asked(name, given)) and not own.startswith("qkv")}
    return {name: asked.get(name) or _usual_block(network, name) for name in names}


def _usual_block(network: Any, name: str) -> str:
    steps = _ADAPTER.sub("", name).split(".")[:-1]
    modules = [network.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    own, words = (
        modules[-1],
        [f"{step} {type(each).__name__}" for step, each in zip(["", *steps], modules, strict=True)],
    )
    if own is network.get_input_embeddings():
        return "emb"
    if own is network.get_output_embeddings():
        return "head"
    if isinstance(own, nn.Embedding):
        return "pos" if re.search("pos|wpe", steps[-1]) else "emb"
    if re.search("Norm(?!al)", type(own).__name__):
        return "norm"
    # The nearest part that says what it is. A whole layer's class may have either word in its name.
    for depth in range(len(steps), 0, -1):
        if steps[depth - 1].isdecimal():
            continue
        if _ATTENTION.search(words[depth]):
            return "qk" if _QUERY_OR_KEY.search(steps[-1]) else "vo"
        if _FEED_FORWARD.search(words[depth]):
            break
    return "norm" if network.get_parameter(name).ndim < 2 and not name.endswith("bias") else "ffn"


def short_name(name: str) -> str:
    """What the same parameter is called in every layer."""
    name = re.sub(r"(\.whole)?\.(weight|bias)$", "", _ADAPTER.sub("", name))
    return re.sub(r"\.\d+(?=\.|$)", ".*", re.sub(r"^.*?\.\d+\.|^(model|transformer)\.", "", name, count=1))


def by_block(blocks: Mapping[str, str], trained: Iterable[str]) -> dict[str, str]:
    """The mapping as a plan shows it."""
    found: dict[str, dict[str, None]] = {}
    for name in trained:
        found.setdefault(blocks[name], {})[short_name(name)] = None
    return {block: ", ".join(names) for block, names in found.items()}
