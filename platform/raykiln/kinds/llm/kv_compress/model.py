"""A base with its predictors: it makes compressed caches, and generates and scores through them."""

import functools
import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import safetensors.torch
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from raykiln import sdk
from raykiln.data.settings import Quoting
from raykiln.kinds.llm.base import Base, context_of
from raykiln.kinds.llm.data.pieces import encode_pieces, text_pieces
from raykiln.kinds.llm.data.prompts import prompts_in, read_prompts
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import list_sources
from raykiln.kinds.llm.hf.tokenizer import Boundaries
from raykiln.kinds.llm.kv_compress.cache import CompressedCache, Scheme, keep_cache_in_generate
from raykiln.kinds.llm.kv_compress.codec import Predictor, bits_per_value, stages_for
from raykiln.kinds.llm.kv_compress.layout import Layout
from raykiln.kinds.llm.kv_compress.preflight import Inputs, spread_windows
from raykiln.kinds.llm.kv_compress.scoring import EXACT, score_window, summary
from raykiln.kinds.llm.kv_compress.settings import KvCompressJob, Precision, shortest_window
from raykiln.kinds.llm.wording import naming_keys_as
from raykiln.runs.lookup import PathLike
from raykiln.runs.trained import read_description
from raykiln.spec.values import Delimiter, Encoding, Label

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_DESCRIPTION_FILE, _PREDICTORS_FILE = "compression.json", "predictors.safetensors"


@dataclass(frozen=True)
class Compression:
    """What a run makes, with the settings that it was scored under."""

    layout: Layout
    predictors: Sequence[Predictor]
    bits: float
    first_tokens: int
    recent_tokens: int
    window_tokens: int
    eval_tokens: int
    precision: Precision

    @classmethod
    def of(cls, job: KvCompressJob, inputs: Inputs, layout: Layout, predictors: Sequence[Predictor]) -> Self:
        kept = job.model_dump(include={"bits", "first_tokens", "eval_tokens", "precision"})
        return cls(layout, predictors, window_tokens=inputs.window, recent_tokens=inputs.recent, **kept)

    def scheme_with(self, predictors: Sequence[Predictor], bits: float) -> Scheme:
        return Scheme(self.layout, stages_for(predictors, bits), self.first_tokens, self.recent_tokens)

    def write(self, folder: sdk.Store) -> None:
        tensors = {
            f"{stream}.{name}": tensor.cpu()
            for stream, each in enumerate(self.predictors)
            for name, tensor in vars(each).items()
        }
        folder.write(_PREDICTORS_FILE, safetensors.torch.save(tensors))
        described = {name: value for name, value in vars(self).items() if name != "predictors"}
        folder.write_json(_DESCRIPTION_FILE, described | {"layout": asdict(self.layout)})

    @classmethod
    def read(cls, folder: sdk.Store) -> "Compression":
        with folder.reading(_PREDICTORS_FILE) as path:
            tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
        predictors = [
            Predictor(tensors[f"{each}.weight"], tensors[f"{each}.bias"]) for each in range(len(tensors) // 2)
        ]

        def parse(values: Any) -> Compression:
            return cls(**values | {"layout": Layout.from_json(values["layout"])}, predictors=predictors)

        return read_description(folder, _DESCRIPTION_FILE, parse)


class CompressedModel(sdk.Model):
    BATCH_ROWS = 64
    EVALUATES_FILES = REGISTERED_AS_SAVED = True

    def __init__(self, base: Base, compression: Compression) -> None:
        self.base, self.compression, self.coder = base, compression, base.coder()
        self.network = base.network(dtype=DTYPES[compression.precision])
        keep_cache_in_generate(self.network)

    @property
    def scheme(self) -> Scheme:
        return self.compression.scheme_with(self.compression.predictors, self.compression.bits)

    def cache(self, attention_mask: Tensor | None = None) -> CompressedCache:
        """An empty cache, for `generate(..., cache=)` of `network`, or of another copy of the base."""
        return CompressedCache(self.network.config, self.scheme, attention_mask)

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        seed: int = 0,
        chat: bool = False,
        exact: bool = False,
    ) -> str:
        """What follows `prompt`, up to `max_tokens`, an end token or the end of the model's context."""
        ids, device = self._prompt_ids(prompt, chat=chat), self.network.device
        if (room := context_of(self.network.config.get_text_config()) - len(ids)) < 1:
            sizes = f"{len(ids):,} tokens, and the model reads {len(ids) + room:,} with its answer"
            raise sdk.InputError(f"The prompt has {sizes}. Shorten it.")
        inputs = torch.tensor([ids], device=device)
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(seed)
            tokens = self.network.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                cache=None if exact else self.cache(),
                cache_implementation=None,
                use_cache=True,
                max_new_tokens=min(max_tokens, room),
                max_length=None,
                eos_token_id=self.coder.ends or None,
                pad_token_id=(self.coder.ends or [0])[0],
                do_sample=temperature > 0,
                **({"temperature": temperature} if temperature else {"repetition_penalty": 1.0, "num_beams": 1}),
            )[0].tolist()
        # Decoded alone, the first new token could lose the space before it.
        whole, start = self.coder.decode(tokens), self.coder.decode(ids)
        return whole[len(start) :] if whole.startswith(start) else self.coder.decode(tokens[len(ids) :])

    def _prompt_ids(self, prompt: str, *, chat: bool) -> list[int]:
        coder = self.coder
        if chat and not coder.has_chat:
            raise sdk.InputError("This model has no chat template. Give it a text to continue, and leave chat off.")
        text = coder.chat([{"role": "user", "content": prompt}], ask_for_reply=True) if chat else prompt
        ids = [*([] if chat else coder.start), *coder.encode(text)] or coder.ends[:1] or [0]
        self._require_known(max(ids))
        return ids

    def _require_known(self, token: int) -> None:
        self.coder.require_known(token, self.network.config.get_text_config().vocab_size)

    def predict(
        self,
        batch: Any,
        *,
        prompt_field: sdk.Column = "prompt",
        max_tokens: sdk.Count = 64,
        temperature: NonNegativeFloat = 0.0,
        seed: Annotated[int, Field(ge=0, lt=2**63)] = 0,
        chat: bool = False,
        exact: bool = False,
    ) -> list[str]:
        """Each row goes alone, as padding would move the places at which its tokens are compressed."""
        generate = functools.partial(
            self.generate, max_tokens=max_tokens, temperature=temperature, seed=seed, chat=chat, exact=exact
        )
        return sdk.row_by_row(batch, generate, prompts_in(batch, prompt_field))

    def read(self, file: Path, prompt_field: sdk.Column = "prompt", **table: Any) -> Iterator[Any]:
        return read_prompts(file, prompt_field, self.BATCH_ROWS, table)

    def example(self) -> Any:
        import pandas

        return pandas.DataFrame({"prompt": ["It was the best of times,"]})

    def evaluate(
        self,
        files: Sequence[PathLike],
        *,
        window_tokens: sdk.Count | None = None,
        eval_tokens: sdk.Count | None = None,
        text_field: Label = "text",
        encoding: Encoding = "utf-8",
        delimiter: Delimiter = "auto",
        quotes: Quoting = "auto",
    ) -> dict[str, Any]:
        """On windows spread evenly over the text. Their length and number are the run's, unless they are given."""
        own, context = self.compression, context_of(self.network.config.get_text_config())
        window, shortest = window_tokens or own.window_tokens, shortest_window(own.first_tokens, own.recent_tokens)
        if not shortest <= window <= context:
            raise sdk.InputError(f"window_tokens is {window:,}. This model needs {shortest:,} to {context:,}.")
        patterns = [glob.escape(os.path.abspath(each)) for each in files]
        data = DataSettings(
            files=patterns, text_field=text_field, encoding=encoding, delimiter=delimiter, quotes=quotes
        )
        with naming_keys_as(lambda key: key):
            tokens = self._tokens_of(data)
        if len(tokens) < shortest:
            found = f"The text has {len(tokens):,} tokens, and the cache compresses too few of under {shortest:,}"
            raise sdk.InputError(f"{found}. Give more.")
        return self.score(spread_windows(tokens, self.coder.start, window, eval_tokens or own.eval_tokens))

    def _tokens_of(self, data: DataSettings) -> np.ndarray:
        coder, (sources, _) = self.coder, list_sources(data)
        if sources[0].format == "tokens":
            raise sources[0].error("holds token ids. Give the text.")
        boundaries = Boundaries.of(coder.tokenizer, coder.conventions)
        chunks = encode_pieces(text_pieces(sources, None, data, coder.conventions), coder.tokenizer, boundaries)
        return np.concatenate([np.zeros(0, np.uint8), *chunks])[len(boundaries.start) :]

    def score(self, windows: np.ndarray) -> dict[str, Any]:
        """`windows` holds ids, as [windows, tokens]."""
        self._require_known(int(windows.max()))
        rows = torch.tensor(windows, device=self.network.device)
        scores = [score_window(self.network, {"own": self.scheme}, ids) for ids in rows]
        return summary(scores, "own") | {
            "bits_per_value": bits_per_value(self.compression.layout.widths, self.compression.bits),
            "exact_perplexity": summary(scores, EXACT)["perplexity"],
            "tokens": sum(each[EXACT].shape[1] for each in scores),
        }

    def use_gpu(self) -> None:
        if gpu := sdk.current_gpu():
            self.network.to(gpu)
            self.compression = replace(
                self.compression, predictors=[each.to(gpu) for each in self.compression.predictors]
            )

    def save(self, folder: sdk.Store) -> None:
        self.compression.write(folder)
        self.base.write(folder, with_files=True)

    @classmethod
    def load(cls, folder: sdk.Store) -> Self:
        return cls(Base.read(folder), Compression.read(folder))
