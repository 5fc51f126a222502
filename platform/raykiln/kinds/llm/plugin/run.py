"""A run: the base's pass, the training of the plugin and its baselines, and their answers."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.llm.base import Base
from raykiln.kinds.llm.plugin.base_pass import BasePass, batches_of, read_logits
from raykiln.kinds.llm.plugin.bleu import bleu, questions_in
from raykiln.kinds.llm.plugin.candidates import train_all
from raykiln.kinds.llm.plugin.decoding import Decoder, Ids, load_network, prompt_batches
from raykiln.kinds.llm.plugin.model import Description, Plugin
from raykiln.kinds.llm.plugin.preflight import Inputs, rows_of
from raykiln.kinds.llm.plugin.report import ANSWERS_FILE, CANDIDATES_FILE
from raykiln.kinds.llm.plugin.settings import PluginJob, Precision
from raykiln.kinds.llm.plugin.steering import Steering
from raykiln.kinds.llm.plugin.training import Dataset, Trained
from raykiln.kinds.llm.plugin.vocabulary import Row

_NOTABLE_GAIN = 0.01
"""In nats a token, over the last `patience` epochs."""


@dataclass(frozen=True)
class Frozen:
    """The base, which each worker loads once in a map."""

    base: Base
    precision: Precision

    @functools.cached_property
    def decoder(self) -> Decoder:
        return Decoder(load_network(self.base, self.precision).to(sdk.worker_device()), self.base.coder().ends)


@sdk.on_workers
def run(attempt: sdk.Attempt[PluginJob], journal: sdk.Journal) -> dict[str, Any]:
    job = attempt.job
    inputs: Inputs = attempt.data
    frozen, train, val = Frozen(inputs.base, job.precision), rows_of(inputs.pairs.train), rows_of(inputs.pairs.val)

    cached = sdk.stage("base pass", base_pass, frozen, train + val, inputs.vocabulary.steered)
    data = Dataset(train + val, cached, len(train))
    candidates = train_all(job, data, inputs.vocabulary, inputs.size)
    best = {name: each[0] for name, each in candidates.items() if name in ("plugin", *job.baselines)}
    scores = {name: {"val_loss": each.val_loss} for name, each in best.items()}
    scores["base"] = {"val_loss": -data.base_log_probs(data.val).double().mean().item()}
    if job.bleu.prompts:
        for name, score in _bleu_scores(attempt, frozen, val, best).items():
            scores[name]["bleu"] = score

    plugin = best["plugin"]
    description = Description.of(job, inputs.pairs.form, inputs.size, inputs.context, inputs.max_tokens)
    model = Plugin(plugin.steering, inputs.base.as_named_in(attempt.folder), description)
    model.write(sdk.model_folder(attempt.folder), with_base=False)
    _log_curves(journal, best)
    attempt.folder.artifacts.write_json(CANDIDATES_FILE, _described(candidates))
    losses = [loss for *_, loss in plugin.curve]
    return scores["plugin"] | {
        "best_epoch": plugin.best_epoch,
        "weight_decay": plugin.weight_decay,
        "still_improving": min(losses[: -job.train.patience] or losses[:1]) - plugin.val_loss > _NOTABLE_GAIN,
        "parameters": sum(each.numel() for each in plugin.steering.parameters()),
        "baselines": {name: scores[name] for name in job.baselines},
    }


def base_pass(frozen: Frozen, rows: list[Row], steered: np.ndarray) -> BasePass:
    def read_batch(batch: list[Row]) -> np.ndarray:
        found = read_logits(frozen.decoder.network, batch, steered)
        if np.isnan(found).any():
            raise sdk.InputError.at("base", "gives logits that are not numbers. Check its weights.")
        return found

    batches = list(batches_of(rows))
    return BasePass.gather(rows, batches, sdk.map(read_batch, [[rows[index] for index in each] for each in batches]))


def answer(
    frozen: Frozen, steerings: dict[str, Steering | None], prompts: Sequence[Ids], max_tokens: int
) -> dict[str, list[list[int]]]:
    def answer_batch(item: tuple[str, list[int]]) -> list[list[int]]:
        steering = steerings[item[0]]
        own = None if steering is None else copy.deepcopy(steering).to(sdk.worker_device())
        return frozen.decoder.answers(own, [prompts[index] for index in item[1]], max_tokens)

    items = [(name, batch) for name in steerings for batch in prompt_batches(prompts, max_tokens)]
    found: dict[str, dict[int, list[int]]] = {name: {} for name in steerings}
    for (name, batch), answers in zip(items, sdk.map(answer_batch, items), strict=True):
        found[name] |= zip(batch, answers, strict=True)
    return {name: [each[index] for index in range(len(prompts))] for name, each in found.items()}


def _bleu_scores(
    attempt: sdk.Attempt[PluginJob], frozen: Frozen, val: list[Row], best: dict[str, Trained]
) -> dict[str, float]:
    job, coder, max_tokens = attempt.job, frozen.base.coder(), attempt.data.max_tokens
    questions = questions_in(val, coder, job.bleu.prompts)
    prompts = [each.prompt for each in questions]
    found = answer(frozen, {name: each.steering for name, each in best.items()}, prompts, max_tokens)
    if "base" in job.baselines:
        found |= sdk.stage("base answers", answer, frozen, {"base": None}, prompts, max_tokens)
    texts = {name: [coder.decode(ids) for ids in each] for name, each in found.items()}
    rows = [
        {"prompt": coder.decode(question.prompt), "references": question.references}
        | {name: each[index] for name, each in texts.items()}
        for index, question in enumerate(questions)
    ]
    attempt.folder.artifacts.write_json(ANSWERS_FILE, rows)
    return {name: bleu(each, questions, job.bleu.tokenize) for name, each in texts.items()}


def _log_curves(journal: sdk.Journal, best: dict[str, Trained]) -> None:
    by_epoch = {epoch: {"train/loss": train, "val/loss": val} for epoch, train, val in best["plugin"].curve}
    for name in ("bias", "small_alone"):
        for epoch, _, val in best[name].curve if name in best else ():
            by_epoch.setdefault(epoch, {})[f"val/loss/{name}"] = val
    for epoch in sorted(by_epoch):
        journal.log(epoch, by_epoch[epoch])


def _described(candidates: dict[str, list[Trained]]) -> list[dict[str, Any]]:
    return [
        {"model": name, "weight decay": each.weight_decay, "best epoch": each.best_epoch, "val_loss": each.val_loss}
        | ({"small model's share": each.steering.weight} if name == "mixture" else {})
        for name, found in candidates.items()
        for each in found
    ]
