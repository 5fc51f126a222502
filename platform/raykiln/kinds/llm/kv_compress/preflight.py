"""The base, and the windows of text to calibrate and to score on."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln.kinds.llm.base import Base, prepare_base
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.hf.conventions import TOKENIZER_FILE
from raykiln.kinds.llm.kv_compress.layout import layers_to_compress, unsuited
from raykiln.kinds.llm.kv_compress.quantizer import Quantizer
from raykiln.kinds.llm.kv_compress.settings import USUAL_WINDOW, KvCompressJob
from raykiln.sdk import InputError, Plan, Prepared, Store, random_stream
from raykiln.spec.files import blaming

_FEWEST_USUAL_TOKENS = 8192
_SMALL_GROUP = 16
_USUAL_TOKENS_PER_CHANNEL, _FEW_TOKENS_PER_CHANNEL = 16, 8


@dataclass(frozen=True)
class Inputs:
    base: Base
    window: int
    recent: int
    calibration: np.ndarray
    """Ids, as [windows, tokens]. Its windows are shorter than `window` only if its whole text is."""
    held_out: np.ndarray


def preflight(job: KvCompressJob, workers: int, cache: Store) -> Prepared:
    base = prepare_base(job, cache)
    config, coder, window = base.config(), base.coder(), _window(job, base.context)
    layers = layers_to_compress(config, base.context)
    width = max(_width_of_keys(config.per_layer_config[index]) for index in layers)
    tokenizer = str(base.local_files().path(TOKENIZER_FILE))
    corpus = prepare_corpus(
        job.data.for_reading().model_copy(update={"tokenizer": tokenizer}), cache, coder.conventions
    )
    train, val = (corpus.tokens(part)[corpus.start_tokens :] for part in ("train", "val"))
    source = "data.dataset" if job.data.dataset else "data.files"
    if len(val) < job.shortest_window:
        key, advice = ("data.val_files", "Name more") if job.data.val_files else (source, "Raise data.val_fraction")
        found = f"leaves {len(val):,} tokens to score, and a cache compresses too few of under {job.shortest_window:,}"
        raise InputError.at(key, f"{found}. {advice}, add text, or lower recent_tokens.")
    if len(train) < job.shortest_window:
        found = f"leaves {len(train):,} tokens to calibrate on, and {job.shortest_window:,} are the least"
        raise InputError.at(source, " ".join([f"{found}.", *corpus.notes, "Add text."]))

    usual = max(_FEWEST_USUAL_TOKENS, _USUAL_TOKENS_PER_CHANNEL * width)
    wanted = usual if job.calibration_tokens == "auto" else job.calibration_tokens
    calibration = spread_windows(train, coder.start, window, wanted, random_stream(job.seed))
    held_out = spread_windows(val, coder.start, window, job.eval_tokens)
    recent = job.recent_for(held_out.shape[1])
    with blaming(source):
        coder.require_known(int(max(calibration.max(), held_out.max())), config.vocab_size)

    warnings = list(corpus.notes)
    if calibration.size < _FEW_TOKENS_PER_CHANNEL * width:
        warnings.append(
            f"{calibration.size:,} tokens are few for predictors with {2 * width:,} inputs, which may overfit. "
            f"{'Raise calibration_tokens to' if wanted < min(usual, len(train)) else 'Add text, for'} {usual:,}."
        )
    if (group := Quantizer(job.bits, width).group) < _SMALL_GROUP:
        found = f"The keys' width of {width} divides only into groups of {group}, and each group has a scale of 16 bits"
        warnings.append(f"{found}. That adds {16 / group:g} bits to each value.")
    facts = {
        "base": f"{base.location}, of type {config.model_type}",
        "compressed_layers": f"{len(layers)} of {config.num_hidden_layers}",
        "window_tokens": window,
        "recent_tokens": recent,
        "calibration_tokens": calibration.size,
        "eval_tokens": held_out.size,
        "scratch_disk_mib": (calibration.size * len(layers) * 2 * width * 2) >> 20,
    }
    fingerprint = hashlib.sha256(f"{base.digest} {corpus.fingerprint}".encode()).hexdigest()
    parts = {name: digest for name, digest in corpus.inputs.items() if tokenizer not in name} | {
        "the base": base.digest
    }
    return Prepared(
        Plan(facts, tuple(warnings)), fingerprint, Inputs(base, window, recent, calibration, held_out), parts
    )


def spread_windows(
    tokens: np.ndarray, start: list[int], window: int, most_tokens: int, generator: np.random.Generator | None = None
) -> np.ndarray:
    """One from each of some equal parts of the text: in its middle, or with a generator anywhere in it.

    Each begins with `start`, as a prompt does.
    """
    length = min(window - len(start), len(tokens))
    count = max(1, min(most_tokens // window, len(tokens) // length))
    edges = np.arange(count + 1) * len(tokens) // count
    earliest, latest = edges[:-1], edges[1:] - length
    firsts = (earliest + latest) // 2 if generator is None else generator.integers(earliest, latest, endpoint=True)
    return np.array([[*start, *tokens[first : first + length].tolist()] for first in firsts], dtype=np.int64)


def _window(job: KvCompressJob, context: int) -> int:
    window = min(USUAL_WINDOW, context) if job.window_tokens == "auto" else job.window_tokens
    if window > context:
        raise InputError.at("window_tokens", f"is {window:,}, and the model reads {context:,} tokens. Lower it.")
    if window < job.shortest_window:
        found = (
            f"is {job.recent_for(window):,}, and the model reads {context:,} tokens, so it would hardly compress any"
        )
        raise InputError.at("recent_tokens", f"{found}. Lower it.")
    return window


def _width_of_keys(config: Any) -> int:
    """A guess that only sizes the calibration. The run measures the true widths."""
    if not (heads := getattr(config, "num_attention_heads", None)):
        raise unsuited(config, "it has no attention heads")
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (getattr(config, "num_key_value_heads", None) or heads) * size
