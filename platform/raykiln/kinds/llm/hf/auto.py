"""Any causal model of `transformers`, from a folder on this machine and back. Nothing here asks the hub."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from raykiln.engines.gradient.products import Linear, linear
from raykiln.errors import InputError, RaykilnError, is_out_of_memory, nearest
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE, GENERATION_FILE, TOKENIZER_FILE
from raykiln.kinds.llm.hf.screening import (
    VOCABULARY_FILES,
    Allowed,
    description_files,
    has_safetensors,
    read_config,
    weight_files,
)
from raykiln.quick_imports import hiding
from raykiln.storage.store import Store

_ONE_FILE = 1 << 50


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    logs = transformers.utils.logging
    with contextlib.ExitStack() as stack:
        if logs.is_progress_bar_enabled():
            logs.disable_progress_bar()
            stack.callback(logs.enable_progress_bar)
        yield


@contextlib.contextmanager
def explaining(subject: object, advice: str) -> Iterator[None]:
    """`transformers` raises errors of every class."""
    try:
        with _without_bars():
            yield
    except Exception as error:
        if isinstance(error, RaykilnError) or is_out_of_memory(error):
            raise
        words = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(f"{subject} cannot be loaded ({type(error).__name__}: {words}). {advice}") from None


def load_config(folder: Store, allowed: Allowed, name: object = "") -> Any:
    values, name = read_config(folder), name or folder
    if folder.exists("adapter_config.json"):
        raise InputError(f"{name} holds a model and also an adapter_config.json. Merge the adapter, or move it out.")
    kind, classes = values["model_type"], values.get("auto_map")
    built_in = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    own = str(classes.get("AutoModelForCausalLM", "")).rpartition(".")[2] if isinstance(classes, dict) else ""
    # Many models keep the code that they had before `transformers` took their class in.
    if own and own != built_in and not allowed.code:
        raise allowed.refusing_code(name)
    if not (own or built_in):
        near = nearest(kind, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        advice = f"Did you mean {near}? " * bool(near) + "A newer one may know it."
        raise InputError(
            f"{name} is of type {kind!r}, which is no causal model of transformers {transformers.__version__}. {advice}"
        )
    with explaining(f"The config of {name}", "Correct it, or fetch it again."):
        config = AutoConfig.from_pretrained(folder.root, trust_remote_code=allowed.code)
    reads_ahead = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or reads_ahead:
        raise InputError(f"{name} is of type {kind!r}, and has an encoder. Give a model that is a decoder alone.")
    # These could name a kernel to download and run, or a pickle to read.
    config._attn_implementation = config._experts_implementation = None
    vars(config).pop("transformers_weights", None)
    return config


def load_network(folder: Store, allowed: Allowed, dtype: Any = torch.float32, **options: Any) -> Any:
    """On the CPU, in eval mode. With the `dtype` auto, it maps most weights into memory as they are stored."""
    config = load_config(folder, allowed)
    weight_files(folder, allowed)
    with explaining(folder, "Fetch it again."):
        network, found = AutoModelForCausalLM.from_pretrained(
            str(folder.root),
            config=config,
            dtype=dtype,
            trust_remote_code=allowed.code,
            use_safetensors=has_safetensors(folder),
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    # `transformers` would fill these in at random.
    if lacking := sorted([*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])]):
        problem = f"has no {lacking[0]} of the shape that its {CONFIG_FILE} calls for"
        raise InputError(f"{folder} {problem}. Fetch it again, or give a model with an output head.")
    return _with_fast_products(network)


def new_network(folder: Store, allowed: Allowed, *, hollow: bool = False) -> Any:
    """With first weights from torch's global generator. A hollow one's are on the meta device; its buffers are real."""
    config = load_config(folder, allowed)
    with explaining(f"A model of type {config.model_type}", "Correct its config."):
        with init_empty_weights(include_buffers=False) if hollow else contextlib.nullcontext():
            network = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=allowed.code)
        network.tie_weights()
    return _with_fast_products(network.eval())


def _with_fast_products(network: Any) -> Any:
    for module in network.modules():
        if faster := {torch.nn.Linear: Linear, Conv1D: _Conv1D}.get(type(module)):
            module.__class__ = faster
    return network


class _Conv1D(Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer, whose weight is [in, out]."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self.weight.T, self.bias)


def load_tokenizer(folder: Store, allowed: Allowed) -> Tokenizer | None:
    """The one that `AutoTokenizer` uses. Its class may rebuild it, so it can differ from the folder's file."""
    if not any(map(folder.exists, VOCABULARY_FILES)):
        return None  # `AutoTokenizer` would make an empty one.
    with explaining(f"The tokenizer of {folder}", "Give a model with a tokenizer.json."):
        loaded = AutoTokenizer.from_pretrained(folder.root, trust_remote_code=allowed.code)
        return Tokenizer.from_str(loaded.backend_tokenizer.to_str())


def description_of(folder: Store, allowed: Allowed) -> dict[str, bytes]:
    """A model's files besides its weights, by name."""
    files = {name: folder.read(name) for name in description_files(folder, allowed)}
    tokenizer = load_tokenizer(folder, allowed)
    return files | ({TOKENIZER_FILE: tokenizer.to_str().encode()} if tokenizer else {})


def save_network(network: Any, description: dict[str, bytes], target: Store) -> None:
    """Into a folder on this machine, with the names and the layout of the published model."""
    # `transformers` loads generation settings that it refuses to save.
    own, network.generation_config = network.generation_config, GenerationConfig()
    try:
        with _without_bars(), hiding("deepspeed"):  # It would import that only to look for an engine, and print.
            network.save_pretrained(target.root, max_shard_size=_ONE_FILE)
    finally:
        network.generation_config = own
    target.remove(GENERATION_FILE)
    for name, content in description.items():
        if name != CONFIG_FILE:
            target.write(name, content)
