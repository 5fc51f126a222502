"""A fine-tuned model, which reads new rows as it read its own."""

import functools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from tokenizers import Tokenizer

from raykiln.data.settings import Column
from raykiln.engines.gradient.trained import read_weights
from raykiln.kinds.llm import assembly, trained
from raykiln.kinds.llm.base import NOTE_FILE
from raykiln.kinds.llm.data.corpus import in_batches
from raykiln.kinds.llm.data.pair_rows import Writer, read_new_rows
from raykiln.kinds.llm.data.pair_settings import PairFormat
from raykiln.kinds.llm.data.pairs import Fitter
from raykiln.kinds.llm.finetune.packing import Row, pack
from raykiln.kinds.llm.hf.coder import Coder
from raykiln.kinds.llm.hf.screening import Allowed
from raykiln.kinds.llm.model.shape import MOST_NEW_TOKENS
from raykiln.kinds.llm.model.wrapped import Wrapped
from raykiln.kinds.llm.origin import Origin
from raykiln.runs.trained import read_description
from raykiln.sdk import Count, InputError, RunFolder, Store, model_folder, row_by_row

logger = logging.getLogger(__name__)

ROWS_FILE = "rows.json"
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class TunedModel(trained.LanguageModel):
    EVALUATES_FILES = False

    model: Wrapped
    tokenizer: Tokenizer
    form: PairFormat = PairFormat()  # noqa: RUF009

    @classmethod
    def of(cls, plain: trained.LanguageModel, folder: Store) -> "TunedModel":
        form = read_description(folder, ROWS_FILE, lambda values: PairFormat(**values))
        return cls(**{each.name: getattr(plain, each.name) for each in fields(plain)}, form=form)

    @classmethod
    def load(cls, folder: Store) -> "TunedModel":
        return cls.of(trained.load_origin(Origin(None, folder, allowed=Allowed.as_stored(folder))), folder)

    def save(self, folder: Store) -> None:
        super().save(folder)
        folder.write_json(ROWS_FILE, self.form.model_dump())

    @functools.cached_property
    def _coder(self) -> Coder:
        return Coder(self.tokenizer, self.conventions)

    def read(
        self, file: Path, prompt_field: Column | None = None, completion_field: Column | None = None, **table: Any
    ) -> Iterator[Any]:
        return read_new_rows(file, self.form.with_columns(prompt_field, completion_field), self.BATCH_ROWS, table)

    def example(self) -> pandas.DataFrame:
        return pandas.DataFrame({self.form.prompt_field: ["a"]})

    def predict(  # type: ignore[override]
        self,
        batch: Any,
        *,
        prompt_field: Column | None = None,
        max_tokens: Annotated[Count, Field(le=MOST_NEW_TOKENS)] = 256,
        temperature: NonNegativeFloat = 0.0,
        top_k: NonNegativeInt | None = None,
        seed: Annotated[int, Field(ge=0, lt=2**63)] = 0,
    ) -> list[str]:
        """The answer to each row's prompt, or to its conversation."""
        rules, context = (
            self.sampling(max_new_tokens=max_tokens, temperature=temperature, top_k=top_k),
            self.model.shape.context,
        )

        def answer(ids: list[int]) -> str:
            if len(ids) >= context:
                raise InputError(f"The prompt has {len(ids):,} tokens, and the model reads {context:,}. Shorten it.")
            within = rules.model_copy(update={"max_new_tokens": min(max_tokens, context - len(ids))})
            return self.form.without_template("".join(self.continuation(self.tokenizer, ids, within, seed, plain=True)))

        return row_by_row(batch, answer, Writer(self._coder, self.form.with_columns(prompt_field)).prompts(batch))

    def evaluate(  # type: ignore[override]
        self, batches: Iterable[Any], *, prompt_field: Column | None = None, completion_field: Column | None = None
    ) -> dict[str, Any]:
        """The mean loss over the answers' tokens."""
        writer = Writer(self._coder, self.form.with_columns(prompt_field, completion_field))
        fitter = Fitter(self.model.shape.context, cut=False)
        examples = (each for batch in batches for row in writer.rows(batch) for each in fitter.fitted(row))
        loss = self.loss_on(each.as_arrays() for each in examples)
        for warning in (warnings := fitter.warnings("")):
            logger.warning(warning)
        if loss is None:
            raise InputError(" ".join(["There is no row to score.", *warnings]))
        return {"loss": loss}

    @torch.no_grad()
    def loss_on(self, rows: Iterable[Row]) -> float | None:
        total, count = 0.0, 0
        for part in in_batches(rows, lambda row: len(row[0]), _BATCH_TOKENS):
            self.require_known(max(int(ids.max()) for ids, _ in part))
            packed = pack(part, self.device, longest_line=self.model.longest_line)
            total += self.model(packed.tokens, packed.targets, positions=packed.positions).item()
            count += sum(int(scored.sum()) for _, scored in part)
        return total / count if count else None


def load_model(run: RunFolder) -> TunedModel:
    folder = model_folder(run)
    return TunedModel.load(folder) if folder.exists("config.json") else TunedModel.of(trained.load_model(run), folder)


def export(
    run: RunFolder, target: Store, *, adapter: bool = False, dtype: Literal["float32", "bfloat16"] = "float32"
) -> None:
    folder = model_folder(run)
    if not adapter:
        (tuned := load_model(run)).model.to(getattr(torch, dtype))
        tuned.save(target)
        return
    if not folder.exists(NOTE_FILE):
        raise InputError.at(
            "adapter", "this model has none: it is registered, or all its weights were trained. Remove it."
        )
    if dtype != "float32":
        raise InputError.at("dtype", "applies to the merged model alone. Remove it.")
    assembly.save_adapter(folder, read_weights(run), target)
    target.copy_from(folder, [ROWS_FILE])
