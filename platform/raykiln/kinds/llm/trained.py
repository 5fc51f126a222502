"""A trained language model, with its tokenizer."""

import codecs
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from raykiln.engines.gradient.trained import load_trained, read_weights, write_weights
from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import TOKENIZER_FILE, Corpus, read_tokenizer
from raykiln.kinds.llm.data.tokenizer import end_of_text, separator, unknown_characters, vocab_size
from raykiln.kinds.llm.generation import sample_tokens
from raykiln.kinds.llm.hf_config import CONFIG_FILE, config_of, read_shape
from raykiln.kinds.llm.hf_weights import read_model, their_weights
from raykiln.kinds.llm.model import Transformer
from raykiln.kinds.llm.origin import Origin
from raykiln.kinds.llm.shape import SHAPE_FILE, Shape
from raykiln.runs.folder import RunFolder
from raykiln.runs.store import Store
from raykiln.runs.trained import model_folder


@dataclass(frozen=True)
class LanguageModel:
    model: Transformer
    tokenizer: Tokenizer | None
    """None if the run was given token files and no tokenizer."""

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 40,
        seed: int = 0,
    ) -> str:
        """What follows `prompt`, up to `max_tokens` or the end-of-text token."""
        return "".join(self.stream(prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed))

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 40,
        seed: int = 0,
    ) -> Iterator[str]:
        """Like `generate`, piece by piece."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise InputError("This run has no tokenizer, so it cannot read text. Train with data.tokenizer set.")
        try:
            codecs.encode(prompt)
        except UnicodeError:
            raise InputError("The prompt is not valid UTF-8. Check your terminal's encoding.") from None
        if unknown := unknown_characters(tokenizer, prompt):
            raise InputError(f"The prompt holds {unknown!r}, which the training text did not. Leave that out.")
        ids = tokenizer.encode(prompt, add_special_tokens=False).ids or separator(tokenizer) or [0]
        device = self.model.lm_head.weight.device
        tokens = sample_tokens(
            self.model,
            self.model.shape,
            ids,
            vocab=vocab_size(tokenizer),
            temperature=temperature,
            top_k=top_k,
            seed=seed,
            device=device,
        )
        end, decoder = end_of_text(tokenizer), DecodeStream(ids, skip_special_tokens=False)
        wanted = itertools.takewhile(lambda token: token != end, itertools.islice(tokens, max_tokens))
        return (decoder.step(tokenizer, token) or "" for token in wanted)


def describe_model(folder: Store, shape: Shape, corpus: Corpus) -> None:
    folder.write_json(SHAPE_FILE, asdict(shape))
    if corpus.store.exists(TOKENIZER_FILE):
        folder.write(TOKENIZER_FILE, corpus.store.read(TOKENIZER_FILE))


def load_model(run: RunFolder) -> LanguageModel:
    return _from_weights(read_weights(run), model_folder(run))


def load_origin(origin: Origin) -> LanguageModel:
    if origin.run:
        return load_model(origin.run)
    return LanguageModel(read_model(origin.files, origin.shape), read_tokenizer(origin.files))


def _from_weights(weights: dict[str, torch.Tensor], folder: Store) -> LanguageModel:
    model = Transformer(Shape(**folder.read_json(SHAPE_FILE)), seed=None)
    load_trained(model, weights)
    return LanguageModel(model, read_tokenizer(folder))


def load_export(folder: Store) -> LanguageModel:
    return load_origin(Origin(read_shape(folder), folder))


def export(run: RunFolder, target: Store) -> None:
    """A folder for `AutoModelForCausalLM` and `AutoTokenizer`."""
    trained = load_model(run)
    shape, tokenizer = trained.model.shape, trained.tokenizer
    end = end_of_text(tokenizer) if tokenizer else None
    write_weights(target, their_weights(trained.model))
    target.write_json(CONFIG_FILE, config_of(shape, end))
    if tokenizer is None:
        return
    target.write(TOKENIZER_FILE, tokenizer.to_str().encode())
    marks = {} if end is None else dict.fromkeys(("bos_token", "eos_token"), tokenizer.id_to_token(end))
    settings = {"model_max_length": shape.context, "model_input_names": ["input_ids", "attention_mask"]}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    target.write_json("tokenizer_config.json", {**settings, **marks})
    # The rows that pad the vocabulary stand for no text.
    padding = list(range(vocab_size(tokenizer), shape.vocab))
    target.write_json(
        "generation_config.json", {"bos_token_id": end, "eos_token_id": end, "suppress_tokens": padding or None}
    )
