"""A trained language model, with its tokenizer."""

import codecs
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from raykiln.engines.gradient.trained import load_trained, read_weights
from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import TOKENIZER_FILE, Corpus, read_tokenizer
from raykiln.kinds.llm.data.tokenizer import end_of_text, separator, unknown_characters, vocab_size
from raykiln.kinds.llm.generation import sample_tokens
from raykiln.kinds.llm.model import Transformer
from raykiln.kinds.llm.shape import Shape
from raykiln.runs.folder import RunFolder
from raykiln.runs.store import Store
from raykiln.runs.trained import model_folder

_SHAPE_FILE = "shape.json"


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
    folder.write_json(_SHAPE_FILE, asdict(shape))
    if corpus.store.exists(TOKENIZER_FILE):
        folder.write(TOKENIZER_FILE, corpus.store.read(TOKENIZER_FILE))


def load_model(run: RunFolder) -> LanguageModel:
    weights, folder = read_weights(run), model_folder(run)
    model = Transformer(Shape(**folder.read_json(_SHAPE_FILE)))
    load_trained(model, weights)
    return LanguageModel(model, read_tokenizer(folder))
