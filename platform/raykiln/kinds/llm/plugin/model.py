"""A trained plugin, with its base."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import pandas
import safetensors.torch
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from raykiln import sdk
from raykiln.data.columns import place
from raykiln.kinds.llm.base import Base
from raykiln.kinds.llm.data.pair_rows import Writer, at_row, read_new_rows
from raykiln.kinds.llm.data.pair_settings import PairFormat
from raykiln.kinds.llm.data.pairs import Fitter
from raykiln.kinds.llm.hf.chat import Turn
from raykiln.kinds.llm.plugin.base_pass import batches_of, read_logits
from raykiln.kinds.llm.plugin.bleu import bleu, questions_in
from raykiln.kinds.llm.plugin.decoding import Decoder, Ids, left_padded, load_network, prompt_batches
from raykiln.kinds.llm.plugin.processor import PluginProcessor
from raykiln.kinds.llm.plugin.settings import Bleu, NewTokens, PluginJob, Precision, Shape
from raykiln.kinds.llm.plugin.steering import Steering, new_transformer
from raykiln.kinds.llm.plugin.vocabulary import Row, Vocabulary
from raykiln.runs.trained import read_description
from raykiln.sdk import Column, InputError

logger = logging.getLogger(__name__)

_DESCRIPTION_FILE, _WEIGHTS_FILE = "plugin.json", "plugin.safetensors"


class Description(sdk.Settings):
    """What a plugin keeps of its job."""

    shape: Shape
    form: PairFormat
    bleu: Bleu
    precision: Precision
    size: int
    context: int
    cuts: bool
    max_tokens: int

    @classmethod
    def of(cls, job: PluginJob, form: PairFormat, size: int, context: int, max_tokens: int) -> Self:
        own = {"shape": job.plugin, "bleu": job.bleu, "precision": job.precision, "cuts": job.data.too_long == "cut"}
        return cls.model_validate(own | {"form": form, "size": size, "context": context, "max_tokens": max_tokens})


class Plugin(sdk.Model):
    BATCH_ROWS = 256
    REGISTERED_AS_SAVED = True

    def __init__(self, steering: Steering, base: Base, description: Description) -> None:
        self.steering, self.base, self.description, self.coder = steering.eval(), base, description, base.coder()

    @functools.cached_property
    def network(self) -> Any:
        """The base, as a model of `transformers`. Someone who brings their own never loads it."""
        return load_network(self.base, self.description.precision).to(self.steering.read.device)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.network, self.coder.ends)

    def encode(self, prompts: Sequence[str | list[Turn]]) -> dict[str, Tensor]:
        """`input_ids` and `attention_mask` for `generate`: in the template of training, and padded on the left."""
        if isinstance(prompts, str) or not len(prompts):
            raise InputError("Give a list of one or more prompts.")
        writer = Writer(self.coder, PairFormat(template=self.description.form.template))
        return left_padded(writer.prompts(pandas.DataFrame({"prompt": list(prompts)})), self.steering.read.device)

    def logits_processor(self, inputs: Mapping[str, Tensor], tokenizer: Any) -> PluginProcessor:
        """For one call of `generate` with these `inputs`, on a model whose tokenizer this is."""
        names = ("input_ids", "attention_mask")
        if not (isinstance(inputs, Mapping) and all(isinstance(inputs.get(name), Tensor) for name in names)):
            raise InputError("The inputs need the tensors input_ids and attention_mask. `encode(prompts)` gives them.")
        self._require_same_tokens(tokenizer)
        return PluginProcessor(self.steering, inputs["input_ids"], inputs["attention_mask"])

    def _require_same_tokens(self, tokenizer: Any) -> None:
        """It may have more, such as one that was added for padding."""
        if not hasattr(tokenizer, "get_vocab"):
            raise InputError(f"The tokenizer is a {type(tokenizer).__name__}. Give that of the model which generates.")
        given = tokenizer.get_vocab()
        if not self._tokens.items() <= given.items():
            number, token = min((number, token) for token, number in self._tokens.items() - given.items())
            found = f"is {given[token]:,} in this one" if token in given else "is not in this one"
            problem = f"The plugin was trained with another tokenizer: its token {number:,}, {token!r}, {found}"
            raise InputError(f"{problem}. Give a model with the tokenizer of {self.base.location}, or train anew.")

    @functools.cached_property
    def _tokens(self) -> dict[str, int]:
        return dict(self.coder.tokenizer.get_vocab())

    def predict(
        self, batch: Any, *, prompt_field: Column | None = None, max_tokens: NewTokens | None = None
    ) -> list[str]:
        """The greedy answer to each prompt, without what the template puts around it."""
        writer = Writer(self.coder, self.description.form.with_columns(prompt_field))
        prompts = writer.prompts(batch)
        for index, ids in enumerate(prompts):
            self._require_known(ids, place(batch, index))
            if len(ids) >= (context := self._decoder.context):
                found = f"The prompt has {len(ids):,} tokens, and the base reads {context:,} with the answer"
                raise InputError(f"{place(batch, index)}: {found}. Shorten it.")
        return [writer.form.without_template(each) for each in self._answers(prompts, max_tokens)]

    def evaluate(
        self,
        batches: Iterable[Any],
        *,
        prompt_field: Column | None = None,
        completion_field: Column | None = None,
        bleu_prompts: NonNegativeInt | None = None,
        max_tokens: NewTokens | None = None,
    ) -> dict[str, float]:
        """The loss in nats on each token of the answers, and BLEU."""
        writer = Writer(self.coder, self.description.form.with_columns(prompt_field, completion_field))
        fitter, rows = Fitter(self.description.context, cut=self.description.cuts), []
        for row in (row for batch in batches for row in writer.rows(batch)):
            for example in fitter.fitted(row):
                self._require_known(example.ids, row.place)
                rows.append(Row.of(example.ids, example.scored))
        if not rows:
            raise InputError(" ".join(["There is no row to score.", *fitter.warnings("")]))
        for warning in fitter.warnings(""):
            logger.warning("%s", warning)
        return self.score(rows, bleu_prompts, max_tokens)

    @torch.no_grad()
    def score(
        self, rows: list[Row], bleu_prompts: int | None = None, max_tokens: int | None = None
    ) -> dict[str, float]:
        total, settings = 0.0, self.description.bleu
        for batch in ([rows[index] for index in each] for each in batches_of(rows)):
            cached = read_logits(self.network, batch, self.steering.vocabulary.steered)
            total -= self.steering.scored_tokens(batch, cached).double().sum().item()
        scores = {"loss": total / sum(len(row.places) for row in rows)}
        if questions := questions_in(rows, self.coder, settings.prompts if bleu_prompts is None else bleu_prompts):
            answers = self._answers([each.prompt for each in questions], max_tokens)
            scores["bleu"] = bleu(answers, questions, settings.tokenize)
        return scores

    def _answers(self, prompts: Sequence[Ids], max_tokens: int | None) -> list[str]:
        most, found = max_tokens or self.description.max_tokens, dict[int, list[int]]()
        for batch in prompt_batches(prompts, most):
            answers = self._decoder.answers(self.steering, [prompts[index] for index in batch], most)
            found |= zip(batch, answers, strict=True)
        return [self.coder.decode(found[index]) for index in range(len(prompts))]

    def _require_known(self, ids: Ids, where: str) -> None:
        with at_row(where):
            self.coder.require_known(max(ids), self.description.size)

    def read(
        self, file: Path, prompt_field: Column | None = None, completion_field: Column | None = None, **table: Any
    ) -> Iterator[Any]:
        form = self.description.form.with_columns(prompt_field, completion_field)
        return read_new_rows(file, form, self.BATCH_ROWS, table)

    def example(self) -> Any:
        word = self.coder.decode(self.steering.vocabulary.steered[:8].tolist())
        return pandas.DataFrame({self.description.form.prompt_field: [word or "a"]})

    def use_gpu(self) -> None:
        if gpu := sdk.current_gpu():
            self.steering.to(gpu)
            if "network" in vars(self):  # Else it goes there when it is first used.
                self.network.to(gpu)

    def save(self, folder: sdk.Store) -> None:
        self.write(folder, with_base=True)

    def write(self, folder: sdk.Store, *, with_base: bool) -> None:
        tensors = {f"small.{name}": each.cpu() for name, each in self.steering.small.state_dict().items()}
        tensors |= {name: torch.tensor(ids) for name, ids in vars(self.steering.vocabulary).items()}
        folder.write(_WEIGHTS_FILE, safetensors.torch.save(tensors))
        folder.write_json(_DESCRIPTION_FILE, self.description.model_dump(mode="json"))
        self.base.write(folder, with_files=with_base)

    @classmethod
    def load(cls, folder: sdk.Store) -> Self:
        description = read_description(folder, _DESCRIPTION_FILE, Description.model_validate)
        tensors = safetensors.torch.load(folder.read(_WEIGHTS_FILE))
        vocabulary = Vocabulary(tensors.pop("read").numpy(), tensors.pop("steered").numpy())
        with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's draws as they were.
            steering = Steering(new_transformer(vocabulary, description.shape), vocabulary, description.size)
        steering.load_state_dict(tensors)
        model = cls(steering.requires_grad_(False), Base.read(folder), description)
        if model.base.files.parent.same_place(folder):
            _ = model.network  # The folder may be gone later.
        return model
