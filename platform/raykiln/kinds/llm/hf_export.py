"""Write a model as a folder for `AutoModelForCausalLM` and `AutoTokenizer`."""

from typing import Any

from tokenizers import Tokenizer

from raykiln.engines.gradient.trained import write_weights
from raykiln.kinds.llm.data.boundaries import end_of_text, first_known, start_tokens
from raykiln.kinds.llm.data.conventions import CONFIG_FILE, GENERATION_FILE, TOKENIZER_CONFIG_FILE, Conventions, as_ids
from raykiln.kinds.llm.data.corpus import TOKENIZER_FILE
from raykiln.kinds.llm.data.tokenizer import vocab_size
from raykiln.kinds.llm.hf_config import config_of
from raykiln.kinds.llm.hf_weights import their_weights
from raykiln.kinds.llm.model import Transformer
from raykiln.storage.store import Store

_OF_THE_SOURCE_FOLDER = ("auto_map", "name_or_path", "backend", "_from_model_config", "transformers_version")


def write_folder(target: Store, model: Transformer, tokenizer: Tokenizer | None, conventions: Conventions) -> None:
    shape = model.shape
    found = _special_ids(tokenizer, conventions) if tokenizer else dict.fromkeys(("bos_token_id", "eos_token_id"))
    ids = found | _given(conventions.ids)
    write_weights(target, their_weights(model))
    target.write_json(CONFIG_FILE, config_of(shape) | ids)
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
