"""A trained language model, with its tokenizer."""

import functools
import glob
import importlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from raykiln.data.settings import Column, Quoting
from raykiln.engines.devices import current_gpu
from raykiln.engines.gradient.trained import load_trained, read_weights
from raykiln.errors import InputError
from raykiln.kinds.llm import scoring
from raykiln.kinds.llm.base import auto, on_this_machine
from raykiln.kinds.llm.data.corpus import Corpus
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.hf.chat import Chat
from raykiln.kinds.llm.hf.coder import Coder
from raykiln.kinds.llm.hf.config import own_shape
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE, TOKENIZER_FILE, Conventions, as_ids
from raykiln.kinds.llm.hf.folder import read_model, write_folder
from raykiln.kinds.llm.hf.screening import Allowed, description_files, require_transformers
from raykiln.kinds.llm.hf.tokenizer import (
    Boundaries,
    end_of_text,
    first_known,
    made_ready,
    read_tokenizer,
    unknown_characters,
    vocab_size,
)
from raykiln.kinds.llm.model.generation import Sampling, sample_tokens
from raykiln.kinds.llm.model.shape import MOST_NEW_TOKENS, SHAPE_FILE, Shape
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.llm.model.wrapped import Wrapped
from raykiln.kinds.llm.origin import DESCRIPTION, Origin
from raykiln.kinds.llm.wording import naming_keys_as
from raykiln.plugins.interface import Served
from raykiln.plugins.protocol import Model
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import PathLike
from raykiln.runs.trained import model_folder, read_description, require_whole, require_whole_export
from raykiln.spec.values import Count, Delimiter, Encoding, Label
from raykiln.storage.store import Store


@dataclass(frozen=True)
class LanguageModel(Model):
    BATCH_ROWS = 256
    EVALUATES_FILES = True
    REGISTERED_AS_SAVED = True

    model: Transformer | Wrapped
    tokenizer: Tokenizer | None
    """None if the run was given token files and no tokenizer."""
    conventions: Conventions = field(default_factory=Conventions)
    description: dict[str, bytes] = field(default_factory=dict, repr=False)
    """Of a model that `transformers` computes: its files besides the weights."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def generate(self, prompt: str = "", **settings: Any) -> str:
        """What follows `prompt`, as one text. It takes the settings of `stream`."""
        return "".join(self.stream(prompt, **settings))

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int = 0,
        chat: bool = False,
    ) -> Iterator[str]:
        """What follows `prompt`, in pieces, up to `max_tokens` or an end token. A None takes the model's own setting.

        With `chat`, the prompt is a user's message, and goes through the model's chat template.
        """
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise InputError("This run has no tokenizer, so it cannot read text. Train with data.tokenizer set.")
        rules = self.sampling(max_new_tokens=max_tokens, temperature=temperature, top_k=top_k)
        return self.continuation(tokenizer, self._prompt_ids(tokenizer, prompt, chat=chat), rules, seed)

    def continuation(
        self, tokenizer: Tokenizer, ids: list[int], rules: Sampling, seed: int, *, plain: bool = False
    ) -> Iterator[str]:
        """`plain` leaves out special tokens."""
        self.require_known(max(ids))
        vocab, device = min(vocab_size(tokenizer), self.model.shape.vocab), self.device
        tokens = sample_tokens(self.model, self.model.shape, ids, vocab=vocab, rules=rules, seed=seed, device=device)
        wanted = itertools.takewhile(
            lambda token: token not in rules.eos_token_id, itertools.islice(tokens, rules.max_new_tokens)
        )
        decoder = DecodeStream(ids, skip_special_tokens=plain)
        return _up_to(rules.stop_strings, (decoder.step(tokenizer, token) or "" for token in wanted))

    def predict(
        self,
        batch: Any,
        *,
        prompt_field: Column = "prompt",
        max_tokens: Annotated[Count, Field(le=MOST_NEW_TOKENS)] | None = None,
        temperature: NonNegativeFloat | None = None,
        top_k: NonNegativeInt | None = None,
        seed: Annotated[int, Field(ge=0, lt=2**63)] = 0,
        chat: bool = False,
    ) -> list[str]:
        """What follows each prompt. Every row starts from `seed`, so its answer does not depend on the others."""
        from raykiln.kinds.llm.data.prompts import prompts_in  # They import pandas.
        from raykiln.plugins.batches import row_by_row

        generate = functools.partial(
            self.generate, max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed, chat=chat
        )
        return row_by_row(batch, generate, prompts_in(batch, prompt_field))

    def read(self, file: Path, prompt_field: Column = "prompt", **table: Any) -> Iterator[Any]:
        from raykiln.kinds.llm.data.prompts import read_prompts

        return read_prompts(file, prompt_field, self.BATCH_ROWS, table)

    def example(self) -> Any:
        import pandas

        return pandas.DataFrame({"prompt": [""]})

    def evaluate(
        self,
        files: Sequence[PathLike],
        *,
        context: Count | None = None,
        text_field: Label = "text",
        encoding: Encoding = "utf-8",
        delimiter: Delimiter = "auto",
        quotes: Quoting = "auto",
    ) -> dict[str, Any]:
        """The loss and the bits per byte on text, in any format that training reads."""
        patterns = [glob.escape(os.path.abspath(each)) for each in files]
        data = DataSettings(
            files=patterns, text_field=text_field, encoding=encoding, delimiter=delimiter, quotes=quotes
        )
        with naming_keys_as(lambda key: key):
            return scoring.evaluate(self, data, context)

    def use_gpu(self) -> None:
        if gpu := current_gpu():
            self.model.to(gpu)

    def save(self, folder: Store) -> None:
        if isinstance(self.model, Wrapped):
            auto().save_network(self.model.network, self.description, folder)
        else:
            write_folder(folder, self.model, self.tokenizer, self.conventions)

    @classmethod
    def load(cls, folder: Store) -> "LanguageModel":
        return load_origin(Origin(own_shape(folder), folder, allowed=Allowed.as_stored(folder)))

    def require_known(self, token: int) -> None:
        if self.tokenizer:
            Coder(self.tokenizer, self.conventions).require_known(token, self.model.shape.vocab)

    def sampling(self, **chosen: float | None) -> Sampling:
        tokenizer, own = self.tokenizer, self.conventions
        stops = (own.model_ids("eos_token_id") or as_ids(end_of_text(tokenizer, own))) if tokenizer else []
        return Sampling.of(own.generation, eos_token_id=stops, **chosen)

    def _prompt_ids(self, tokenizer: Tokenizer, prompt: str, *, chat: bool) -> list[int]:
        try:
            prompt.encode()
        except UnicodeError:
            raise InputError("The prompt is not valid UTF-8. Check your terminal's encoding.") from None
        if unknown := unknown_characters(tokenizer, prompt):
            raise InputError(f"The prompt holds {unknown!r}, which the training text did not. Leave that out.")
        if chat and not self.conventions.chat_template:
            raise InputError("This model has no chat template. Give it a text to continue, and leave chat off.")
        if chat:
            asked = Chat([{"role": "user", "content": prompt}], lambda fault: InputError(f"The prompt {fault}"))
            prompt = asked.in_template(self.conventions, ask_for_reply=True)
        boundaries = Boundaries.of(tokenizer, self.conventions)
        ids = [*([] if chat else boundaries.before(prompt)), *tokenizer.encode(prompt, add_special_tokens=False).ids]
        return ids or [first_known(tokenizer, self.conventions.model_ids("bos_token_id") + boundaries.end) or 0]


def _up_to(stops: list[str], pieces: Iterable[str]) -> Iterator[str]:
    """Up to and with the piece that completes one of these texts."""
    tail, longest = "", max(map(len, stops), default=1)
    for piece in pieces:
        yield piece
        tail = tail[-longest:] + piece
        if any(stop in tail for stop in stops):
            return


def describe_model(folder: Store, shape: Shape, corpus: Corpus) -> None:
    folder.write_json(SHAPE_FILE, asdict(shape))
    corpus.conventions.write(folder)
    if corpus.store.exists(TOKENIZER_FILE):
        folder.write(TOKENIZER_FILE, corpus.store.read(TOKENIZER_FILE))


def load_model(run: RunFolder) -> LanguageModel:
    if (folder := model_folder(run)).exists(CONFIG_FILE):  # As the registry keeps it.
        return LanguageModel.load(require_whole(folder))
    weights = read_weights(run)
    if folder.exists(f"{DESCRIPTION}/{CONFIG_FILE}"):
        description = on_this_machine(folder / DESCRIPTION)
        return around(_assembly().trained_network(folder, description, weights), description)
    model = Transformer(read_description(folder, SHAPE_FILE, lambda values: Shape(**values)), seed=None)
    load_trained(model, weights)
    return _with_tokenizer(model, folder)


def load_origin(origin: Origin) -> LanguageModel:
    if Allowed.as_stored(origin.files).code and (origin.run or origin.is_adapter) and not origin.allowed.code:
        raise origin.allowed.refusing_code(origin.files)
    if origin.run:
        return load_model(origin.run)
    require_whole_export(origin.files)
    if origin.shape:
        return _with_tokenizer(read_model(origin.files, origin.shape), origin.files)
    if origin.is_adapter:
        return around(_assembly().exported_adapter(origin.files), origin.files / DESCRIPTION)
    folder = on_this_machine(origin.files)
    network, description = auto().load_network(folder, origin.allowed), auto().description_of(folder, origin.allowed)
    return around(network, folder, description)


def around(network: Any, folder: Store, description: dict[str, bytes] | None = None) -> LanguageModel:
    """A network of `transformers`, with the tokenizer and the settings in `folder`."""
    files = description or {name: folder.read(name) for name in description_files(folder, Allowed.as_stored(folder))}
    model, conventions = Wrapped(network, _assembly().shape_of(network)).eval(), Conventions.read(folder)
    with torch.no_grad():
        model.traits = model.find_traits(model, torch.device("cpu"))
    tokenizer = (
        made_ready(Tokenizer.from_buffer(files[TOKENIZER_FILE]), conventions) if TOKENIZER_FILE in files else None
    )
    return LanguageModel(model, tokenizer, conventions, files)


def _assembly() -> Any:
    require_transformers("This model")
    return importlib.import_module("raykiln.kinds.llm.assembly")


def _with_tokenizer(model: Transformer, folder: Store) -> LanguageModel:
    conventions = Conventions.read(folder)
    return LanguageModel(model, read_tokenizer(folder, conventions), conventions)


def serve(model: LanguageModel) -> Served:
    """In MLflow's registry: prompts in, continuations out."""

    def predict(inputs: Any, **params: Any) -> list[str]:
        return [model.generate(prompt, **params) for prompt in inputs["prompt"]]

    own = model.sampling()
    temperature = own.temperature if own.do_sample else 0.0
    params = {"max_tokens": own.max_new_tokens, "temperature": temperature, "top_k": own.top_k}
    return Served(model.example(), predict, params | {"seed": 0, "chat": False}, "llm" if model.description else None)
