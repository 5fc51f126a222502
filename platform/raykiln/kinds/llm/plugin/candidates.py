"""The plugin and its rivals, trained side by side. The validation loss chooses among each one's candidates."""

import copy
from typing import NamedTuple

import torch

from raykiln import sdk
from raykiln.kinds.llm.plugin.network import Bias
from raykiln.kinds.llm.plugin.settings import PluginJob, Training
from raykiln.kinds.llm.plugin.steering import Steering, Unaided, mix, new_transformer
from raykiln.kinds.llm.plugin.training import Dataset, Trained, train
from raykiln.kinds.llm.plugin.vocabulary import Vocabulary, unigram

_BIAS_TRAINING = Training(epochs=100, lr=0.1, weight_decay=[0, 0.01, 0.1])
"""Its own, so that settings which suit the transformer cannot weaken it."""
_MIXTURE_WEIGHTS = [0, 0.01, 0.02, *(each / 20 for each in range(1, 20)), 0.98, 0.99, 1]
_SCORED_ROWS = 16


class Candidate(NamedTuple):
    name: str
    settings: Training
    weight_decay: float


def train_all(job: PluginJob, data: Dataset, vocabulary: Vocabulary, size: int) -> dict[str, list[Trained]]:
    """By name: each one's candidates, the best first."""
    settings = {"plugin": job.train}
    settings |= {"small_alone": job.train} if {"small_alone", "mixture"} & {*job.baselines} else {}
    settings |= {"bias": _BIAS_TRAINING} if "bias" in job.baselines else {}
    candidates = [
        Candidate(name, each, decay) for name, each in settings.items() for decay in each.decays(data.train_rows)
    ]
    shape, seed, alone = job.plugin, job.seed, Unaided(unigram(data.rows[: data.train_rows], size), 1.0)

    def train_one(candidate: Candidate) -> Trained:
        # Not by its place in the map: a model's result must not depend on which others are trained.
        torch.manual_seed(seed)
        small = Bias(len(vocabulary.steered) + 1) if candidate.name == "bias" else new_transformer(vocabulary, shape)
        steering = Steering(small, vocabulary, size, alone if candidate.name == "small_alone" else None)
        return train(steering, data, candidate.settings, candidate.weight_decay)

    found: dict[str, list[Trained]] = {name: [] for name in settings}
    for candidate, trained in zip(candidates, sdk.map(train_one, candidates), strict=True):
        found[candidate.name].append(trained)
    if "mixture" in job.baselines:
        training = job.train
        found["mixture"] = sdk.map(lambda start: mixture(start, data, training), found["small_alone"], name="mixture")
    return {name: sorted(each, key=lambda trained: trained.val_loss) for name, each in found.items()}


def mixture(alone: Trained, data: Dataset, settings: Training) -> Trained:
    """The small model at its best weight, and then trained on through the mixture for as long as that helps."""
    start = _at_best_weight(alone, data)
    if start.steering.weight in (0, 1):
        return start._replace(best_epoch=0)
    return _at_best_weight(train(start.steering, data, settings, alone.weight_decay), data)


@torch.no_grad()
def _at_best_weight(trained: Trained, data: Dataset) -> Trained:
    steering = copy.deepcopy(trained.steering).to(sdk.worker_device())
    steering.weight = 1.0
    parts = [data.val[start : start + _SCORED_ROWS] for start in range(0, len(data.val), _SCORED_ROWS)]
    small, base = torch.cat([data.log_probs(steering, part) for part in parts]).cpu(), data.base_log_probs(data.val)
    loss, steering.weight = min((-mix(small, base, each).double().mean().item(), each) for each in _MIXTURE_WEIGHTS)
    return trained._replace(steering=steering.cpu(), val_loss=loss)
