"""The run: measure the model's cache, collect its keys and values, fit the predictors, and score them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raykiln import sdk
from raykiln.kinds.llm.kv_compress.calibration import Calibrated, StateFiles, calibrate, unrotated_states
from raykiln.kinds.llm.kv_compress.codec import Predictor, bits_per_value, predictor_bytes
from raykiln.kinds.llm.kv_compress.layout import Layout, measure_layout, unsuited
from raykiln.kinds.llm.kv_compress.model import DTYPES, Compression
from raykiln.kinds.llm.kv_compress.preflight import Inputs
from raykiln.kinds.llm.kv_compress.report import DETAILS_FILE
from raykiln.kinds.llm.kv_compress.scoring import EXACT, Scores, held_bytes, require_faithful, score_window, summary
from raykiln.kinds.llm.kv_compress.settings import KvCompressJob

_OURS = "aqua_kv"
_STATES_FOLDER = "states"
_R2_WINDOWS = 2
_MEASURED_TOKENS = 4096
_CURVE_POINTS = 16


@dataclass
class _Worker:
    """A map sends this to each worker once, so each loads the model once, and drops it when the map ends."""

    inputs: Inputs
    job: KvCompressJob

    @functools.cached_property
    def network(self) -> Any:
        return self.inputs.base.network(dtype=DTYPES[self.job.precision]).to(sdk.worker_device())

    def ids(self, window: np.ndarray) -> Tensor:
        return torch.tensor(window, device=self.network.device)


@sdk.on_workers
def run(attempt: sdk.Attempt[KvCompressJob], journal: sdk.Journal) -> dict[str, Any]:
    job, inputs = attempt.job, attempt.data
    worker, base = _Worker(inputs, job), inputs.base

    layout = _once("layout", lambda: _checked_layout(worker))
    files = StateFiles(attempt.folder.store / _STATES_FOLDER, layout.widths)
    windows = [*inputs.calibration, *(held_out := inputs.held_out[:_R2_WINDOWS])]

    def collect(index: int) -> int:
        return files.write(
            index, unrotated_states(worker.network, layout, worker.ids(windows[index]), job.first_tokens)
        )

    tokens = sdk.map(collect, range(len(windows)))
    fitted = _once("fit", lambda: calibrate(files, tokens, len(held_out), job.bits, sdk.worker_device()))
    ours = Compression.of(job, inputs, layout, fitted.predictors)
    zeros = [Predictor.constant(torch.zeros(width)) for width in layout.widths]
    arms = {
        _OURS: (fitted.predictors, job.bits),
        "quantizer": (zeros, job.bits),
        "mean_subtracted": (fitted.means, job.bits),
        "quantizer_one_more_bit": (zeros, job.bits + 1),
    }
    schemes = {name: ours.scheme_with(*arm) for name, arm in arms.items()}

    def score(window: np.ndarray) -> Scores:
        return score_window(worker.network, schemes, worker.ids(window))

    scores = sdk.map(score, list(inputs.held_out))
    length, own = min(_MEASURED_TOKENS, base.context), schemes[_OURS]
    compressed, plain = _once("bytes", lambda: held_bytes(worker.network, own, length, worker.network.dtype))
    ours.write(folder := sdk.model_folder(attempt.folder))
    base.as_named_in(attempt.folder).write(folder)
    attempt.folder.artifacts.write_json(DETAILS_FILE, _details(inputs.recent, layout, fitted, scores))

    results = {
        name: summary(scores, name) | {"bits_per_value": bits_per_value(layout.widths, bits)}
        for name, (_, bits) in arms.items()
    }
    result = results.pop(_OURS)
    journal.log(1, result)
    attempt.folder.store.remove(_STATES_FOLDER)
    return result | {
        "r2_keys": float(np.mean(fitted.r2[2::2] or fitted.r2[:1])),
        "r2_values": float(np.mean(fitted.r2[1::2])),
        "cache_tokens": length,
        "cache_bytes": compressed,
        "cache_bytes_16_bit": plain,
        "predictor_bytes": predictor_bytes(fitted.predictors),
        "baselines": {EXACT: summary(scores, EXACT) | {"bits_per_value": 16}} | results,
    }


def _once(name: str, step: Callable[[], Any]) -> Any:
    """As a map's one item, it is not repeated after a kill."""
    return sdk.map(lambda _: step(), [None], name=name)[0]


def _checked_layout(worker: _Worker) -> Layout:
    network, window = worker.network, worker.inputs.calibration[0]
    try:
        layout = measure_layout(network, worker.inputs.base.context, window.tolist())
        require_faithful(network, layout, worker.ids(window))
    except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        raise unsuited(network.config, f"it fails on a cache that is not its own ({error!r:.200})") from error
    return layout


def _details(recent: int, layout: Layout, fitted: Calibrated, scores: list[Scores]) -> dict[str, Any]:
    def kl_by_position(name: str) -> list[tuple[float, float]]:
        kl = np.mean([each[name][0] for each in scores], axis=0)
        # Each part has whole steps, as the KL falls within one while exact tokens gather.
        size = recent * -(-len(kl) // (recent * _CURVE_POINTS))
        parts = {start: kl[start : start + size] for start in range(0, len(kl), size)}
        return [(recent + start + len(part) / 2, float(part.mean())) for start, part in parts.items()]

    return {
        "kl_by_position": {name: kl_by_position(name) for name in scores[0] if name != EXACT},
        "r2": {
            name: list(zip(layout.layers, fitted.r2[first::2], strict=True))
            for first, name in enumerate(("keys", "values"))
        },
        "scored_tokens": sum(each[EXACT].shape[1] for each in scores),
        "values_per_token": sum(layout.widths),
        "unexplained_layers": layout.unexplained,
    }
