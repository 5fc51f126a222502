"""The block types of Blockwise LR (Wang et al., ICML 2025), and AdamW with a group for each."""

from collections.abc import Collection
from typing import Any

import torch

from raykiln.kinds.llm.optim.settings import OptimizerSettings

_BLOCK_OF_MODULE = {
    "embed_tokens": "emb",
    "embed_positions": "pos",
    "lm_head": "head",
    "query": "qk",
    "key": "qk",
    "gate": "ffn",
    "up": "ffn",
    "down": "ffn",
    "value": "vo",
    "output": "vo",
    "attention_norm": "norm",
    "ffn_norm": "norm",
    "final_norm": "norm",
}


def block_type(parameter_name: str, blocks: Collection[str] = (), model: torch.nn.Module | None = None) -> str:
    """A parameter's block. The position embedding and the head count as `emb`, unless `blocks` names them.

    A `model` of another architecture brings its own mapping.
    """
    module = parameter_name.rpartition(".")[0].rpartition(".")[2]
    if not (block := getattr(model, "blocks", {}).get(parameter_name) or _BLOCK_OF_MODULE.get(module)):
        raise ValueError(f"{parameter_name} has no block type. A fused qkv must be split into query, key and value.")
    return "emb" if block in ("pos", "head") and block not in blocks else block


def block_groups(model: torch.nn.Module, blocks: Collection[str]) -> list[dict[str, Any]]:
    """An optimiser's groups, each with a `name`. None is empty, as DeepSpeed would drop it."""
    members: dict[str, list[torch.nn.Parameter]] = {block: [] for block in blocks}
    for name, tensor in model.named_parameters():
        if tensor.requires_grad:
            members[block_type(name, blocks, model)].append(tensor)
    return [{"name": block, "params": tensors} for block, tensors in members.items() if tensors]


def blockwise_adamw(model: torch.nn.Module, settings: OptimizerSettings) -> torch.optim.AdamW:
    """As in the authors' code, every block decays, norms and embeddings too, by its own rate times `weight_decay`."""
    return torch.optim.AdamW(block_groups(model, settings.ratios()), fused=True, **settings.group_defaults())
