"""Put a model of `transformers` together for training, and take it apart again into the published layout."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from raykiln.engines.gradient.buffers import load_buffers
from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.products import Linear
from raykiln.engines.gradient.task import Forward
from raykiln.engines.gradient.tensor_file import TensorFile, write_tensors
from raykiln.engines.gradient.trained import load_trained, tensors_in
from raykiln.errors import InputError
from raykiln.kinds.llm.base import NOTE_FILE, Base, context_of, on_this_machine
from raykiln.kinds.llm.hf import auto
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE
from raykiln.kinds.llm.hf.screening import Allowed, description_files, has_safetensors, weight_files
from raykiln.kinds.llm.model.fused import Fused, joined, split
from raykiln.kinds.llm.model.shape import LARGEST, AnyShape
from raykiln.kinds.llm.model.wrapped import Traits, Wrapped
from raykiln.kinds.llm.optim.mapping import by_block, decoder_name, find_blocks, fused_layouts
from raykiln.kinds.llm.optim.settings import BlockNames
from raykiln.kinds.llm.origin import DESCRIPTION
from raykiln.runs.references import is_hub_id
from raykiln.runs.trained import read_description
from raykiln.storage.store import Store

PREFIX = "network."
"""Before the network's own names, in a checkpoint."""
_CHANGES_FILE, _ADAPTER_FILE = "changes.json", "adapter_model.safetensors"
_LOGIT_KEYS = ("final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier")


@dataclass(frozen=True)
class Changes:
    """How the network that is trained differs from the published one."""

    fused: dict[str, Fused] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    """The arguments of peft's `LoraConfig`."""

    def apply(self, network: Any) -> None:
        split(network, self.fused)
        if self.lora:
            from peft import inject_adapter_in_model

            try:
                inject_adapter_in_model(self.lora_config(), network)
            except ValueError as error:
                words = " ".join(str(error).split())[:300]
                raise InputError.at("lora.targets", f"peft cannot adapt them: {words} Name other layers.") from None

    def lora_config(self, **more: Any) -> Any:
        from peft import LoraConfig

        return LoraConfig(task_type="CAUSAL_LM", **(self.lora or {}), **more)

    @classmethod
    def read(cls, folder: Store) -> "Changes":
        def parse(values: Any) -> "Changes":
            return cls({name: Fused(**each) for name, each in values["fused"].items()}, values["lora"])

        return read_description(folder, _CHANGES_FILE, parse)


def shape_of(network: Any) -> AnyShape:
    """Its sizes, as far as a config has the usual names for them. They only guide the plan."""
    config, head = network.config.get_text_config(), network.get_output_embeddings()
    vocab, width = network.get_input_embeddings().weight.shape

    def size(*keys: str, default: int) -> int:
        values = (getattr(config, key, None) for key in keys)
        return next((each for each in values if type(each) is int and each > 0), default)

    heads, layers = size("num_attention_heads", default=1), size("num_hidden_layers", default=1)
    experts, active = (
        size("num_local_experts", "num_experts", "n_routed_experts", default=1),
        size("num_experts_per_tok", default=1),
    )
    ends = {id(each.weight) for each in network.modules() if isinstance(each, torch.nn.Embedding) or each is head}
    matrices = {
        name: each.numel() for name, each in network.named_parameters() if each.ndim > 1 and id(each) not in ends
    }
    routed = sum(count for name, count in matrices.items() if ".experts." in name)
    used = sum(matrices.values()) - routed + routed * min(active, experts) // experts
    kv_heads, head_width = size("num_key_value_heads", default=heads), size("head_dim", default=width // heads)
    return AnyShape(
        family=network.config.model_type,
        vocab=vocab,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        width=width,
        ffn=max(width, (used // layers // width - 2 * (heads + kv_heads) * head_width) // 3),
        context=context_of(config),
        tie_embeddings=head is not None and head.weight is network.get_input_embeddings().weight,
        total=(total := sum(each.numel() for each in network.parameters())),
        trained=total,
        used_matrices=used,
        own_head_width=head_width,
        active_experts=active,
        holds_logits=getattr(head, "bias", None) is not None or any(getattr(config, key, None) for key in _LOGIT_KEYS),
        has_expert_modules=any(
            name.endswith("experts") and isinstance(each, torch.nn.ModuleList | torch.nn.ModuleDict)
            for name, each in network.named_modules()
        ),
    )


class Assembly:
    """A folder's model on the meta device, as it is trained."""

    def __init__(self, folder: Store, allowed: Allowed, blocks: BlockNames, lora: Any = None) -> None:
        """`lora` is the job's section of that name."""
        self._folder, self._allowed = folder, allowed
        layers = getattr(auto.load_config(folder, allowed).get_text_config(), "num_hidden_layers", None) or 1
        if layers > LARGEST["layers"]:
            raise InputError(f"{folder / CONFIG_FILE} has {layers:,} layers, above the limit of {LARGEST['layers']:,}.")
        network = auto.new_network(folder, allowed, hollow=True)
        shape, self._wider = shape_of(network), _others_than_bf16(folder, allowed)
        if self._wider is not None and self._wider.keys() <= network.state_dict().keys():
            shape = replace(shape, bf16_weights=sum(each.numel() for each in _inner_linear_weights(network)))
        self.changes = Changes(lora=_lora_of(network, lora)) if lora else Changes(fused_layouts(network, shape, blocks))
        self.changes.apply(network)
        found = find_blocks(network, blocks)
        trained = {name: each.numel() for name, each in network.named_parameters() if each.requires_grad}
        total = sum(each.numel() for each in network.parameters())
        facts: dict[str, Any] = {"total": total, "trained": sum(trained.values()), "blocks": by_block(found, trained)}
        self.model = Wrapped(network, replace(shape, **facts))
        self.model.blocks = {PREFIX + name: block for name, block in found.items()}
        self._source: Any = None

    def keep_frozen_in_bf16(self) -> None:
        """Nothing is lost where they were stored so, and autocast then has no copy to make in each step."""
        for weight in _inner_linear_weights(self.model.network):
            if not weight.requires_grad:
                weight.data = weight.data.bfloat16()

    def load(self, world: World, seed: int) -> None:
        """The leader opens the weights, or draws them if the folder has none. All workers call this together."""
        buffers = {}
        if world.leads:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                self._source = self._as_stored()
                self.changes.apply(self._source)
            saved, own = self._source.state_dict(), dict(self.model.network.named_buffers())
            buffers = {name: saved[name].to(each.dtype) for name, each in own.items() if name in saved}
        load_buffers(self.model.network, world.from_leader(buffers), torch.device("cpu"))

    def _as_stored(self) -> Any:
        if not has_safetensors(self._folder):
            return auto.new_network(self._folder, self._allowed)
        if self._wider is None or not self.model.shape.bf16_weights:
            return auto.load_network(self._folder, self._allowed)
        network = auto.load_network(self._folder, self._allowed, torch.bfloat16)
        held = network.state_dict(keep_vars=True)
        for name, file in self._wider.items():  # Loading has rounded these.
            held[name].data = file.read(name)
        return network

    def first_weights(self) -> Iterator[Tensor]:
        source, self._source = dict(self._source.named_parameters(remove_duplicate=False)), None
        for name, hollow in list(self.model.network.named_parameters()):
            yield torch.empty(hollow.shape, dtype=hollow.dtype).copy_(source.pop(name).detach())

    def find_traits(self, forward: Forward, world: World) -> None:
        self.model.traits = Traits(**world.from_leader(asdict(self.model.find_traits(forward, world.device))))

    def plain_copy(self) -> Wrapped:
        """With the same parameters, on the CPU and not filled in."""
        network = auto.new_network(self._folder, self._allowed, hollow=True)
        self.changes.apply(network)
        _give_memory(network)
        copy = Wrapped(network, self.model.shape)
        copy.blocks = self.model.blocks
        return copy

    def describe(self, target: Store) -> None:
        (target / DESCRIPTION).copy_from(self._folder, description_files(self._folder, self._allowed))
        target.write_json(_CHANGES_FILE, asdict(self.changes))


def _lora_of(network: Any, lora: Any) -> dict[str, Any]:
    head = network.get_output_embeddings()
    modules = network.get_decoder().named_modules(prefix=decoder_name(network))
    layers = {
        name: each
        for name, each in modules
        if (isinstance(each, torch.nn.Linear) or hasattr(each, "nf")) and each is not head
    }
    leaves = {name: name.rpartition(".")[2] for name in layers}
    if lora.targets == "auto":
        # A state-space mixer reads these weights without calling their layers, and a router chooses the experts.
        skipped = {name for name in layers if name.endswith(("mixer.out_proj", "dt_proj", "router", ".gate"))}
        chosen = [name for name in layers if name not in skipped and ".experts." not in name]
    else:
        for target in lora.targets:
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                choices = ", ".join(sorted(set(leaves.values())))
                raise InputError.at("lora.targets", f"the model has no linear layer {target!r}. It has {choices}.")
        chosen = [name for name in layers if f".{name}".endswith(tuple(f".{each}" for each in lora.targets))]
    # By their last names where those mean the same layers, as other tools expect.
    short = sorted({leaves[name] for name in chosen})
    stacked = any(".experts." in name for name, _ in network.named_parameters())  # peft would take their names too.
    same = not stacked and chosen == [name for name, _ in network.named_modules() if name.rpartition(".")[2] in short]
    turned = any(hasattr(layers[name], "nf") for name in chosen)
    return {
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": short if same else chosen,
        "fan_in_fan_out": turned,
    }


def _others_than_bf16(folder: Store, allowed: Allowed) -> dict[str, TensorFile] | None:
    """If the matrices are stored in bf16: the smaller tensors that are not, each with its file."""
    if not has_safetensors(folder):
        return None
    found: dict[str, TensorFile] = {}
    for name in (each for each in weight_files(folder, allowed) if each.endswith(".safetensors")):
        file = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, MemoryError, OverflowError):
            file = TensorFile(folder, name)
        if file is None or file.size != folder.path(name).stat().st_size:
            raise InputError(f"{folder / name} is damaged or cut short. Fetch it again.")
        found |= {key: file for key, each in file.dtypes.items() if each.is_floating_point and each != torch.bfloat16}
    return None if any(len(file.shapes[key]) > 1 for key, file in found.items()) else found


def _inner_linear_weights(network: Any) -> list[Tensor]:
    ends = {id(each.weight) for each in (network.get_input_embeddings(), network.get_output_embeddings()) if each}
    return [each.weight for each in network.modules() if type(each) is Linear and id(each.weight) not in ends]


def _give_memory(network: Any) -> None:
    for tensor in network.parameters():
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(torch.empty(tensor.shape), tensor.requires_grad))


def adapter_in(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the names of peft's file."""
    own = {name.removeprefix(PREFIX): each for name, each in weights.items() if ".lora_" in name}
    return {f"base_model.model.{name.replace('.default.', '.')}": each for name, each in own.items()}


def merged(base: Base, config: Any, adapter: Mapping[str, Tensor]) -> Any:
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    with torch.random.fork_rng([]):
        adapted = get_peft_model(base.network(), config)
    wanted = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if {name: each.shape for name, each in wanted.items()} != {name: each.shape for name, each in adapter.items()}:
        raise InputError(f"The adapter's weights do not fit {base.location}. Restore the model's files from a copy.")
    set_peft_model_state_dict(adapted, dict(adapter))
    return adapted.merge_and_unload().eval()


def trained_network(folder: Store, description: Store, weights: Mapping[str, Tensor]) -> Any:
    """A run's network, in the published layout. `description` is the folder's own, on this machine."""
    changes = Changes.read(folder)
    if changes.lora:
        return merged(Base.read(folder), changes.lora_config(), adapter_in(weights))
    _give_memory(network := auto.new_network(description, Allowed.as_stored(description), hollow=True))
    load_trained(network, joined({name.removeprefix(PREFIX): each for name, each in weights.items()}, changes.fused))
    return network


def save_adapter(folder: Store, weights: Mapping[str, Tensor], target: Store) -> None:
    """A run's adapter as peft reads it, with the tokenizer beside it."""
    base, description = Base.read(folder), folder / DESCRIPTION
    name, _, commit = base.location.partition("@") if is_hub_id(base.location) else (base.location, "", "")
    config = Changes.read(folder).lora_config(
        base_model_name_or_path=name, revision=commit or None, inference_mode=True
    )
    config.save_pretrained(str(target.root))
    write_tensors(target, _ADAPTER_FILE, adapter_in(weights))
    target.copy_from(folder, [NOTE_FILE, *(f"{DESCRIPTION}/{each}" for each in description.files())])
    target.copy_from(description, description.files().keys() - {CONFIG_FILE})
    if base.files.parent == folder:  # An unpacked run carries its base, which is nowhere else on this machine.
        base.write(target, with_files=True)


def exported_adapter(folder: Store) -> Any:
    from peft import LoraConfig

    config = LoraConfig.from_pretrained(str(on_this_machine(folder, weights=False).root))
    config.base_model_name_or_path = None  # The base is read from the cache, under another name.
    return merged(Base.read(folder), config, tensors_in(folder, _ADAPTER_FILE))


def with_blocks(model: Wrapped) -> Wrapped:
    """A loaded model, made ready to have its sharpness measured."""
    split(model.network, fused_layouts(model.network, model.shape, BlockNames()))
    model.blocks = {PREFIX + name: block for name, block in find_blocks(model.network, BlockNames()).items()}
    return model.requires_grad_()
