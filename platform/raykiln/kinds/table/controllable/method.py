"""Train the dial on a random preference for each row, score it beside moved thresholds, and certify it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.table.controllable.baselines import baseline, scores, unseen_residuals
from raykiln.kinds.table.controllable.certificate import certify
from raykiln.kinds.table.controllable.costs import CERTIFIED, SCORED, floor_of
from raykiln.kinds.table.controllable.kind import ControllableJob
from raykiln.kinds.table.controllable.model import LEVELS, Controllable, Correction, shift
from raykiln.kinds.table.linear_start import Centred, LinearStart, in_batches, shares_of

_MOST_POINTS = 5 * len(CERTIFIED)


def losses(outputs: Tensor, y: Tensor, preference: Tensor, residuals: Tensor | None) -> Tensor:
    outputs = outputs + shift(preference, None if residuals is None else residuals.to(outputs.device))
    if residuals is None:
        return preference.gather(1, y[:, None])[:, 0] * nn.functional.cross_entropy(outputs, y, reduction="none")
    return torch.maximum(preference[:, :1] * (y - outputs), preference[:, 1:] * (outputs - y))[:, 0]


def random_preferences(rows: int, sides: int) -> Tensor:
    """Half are uniform over all preferences. Among many classes, those would hardly ever favour one, as the rest do."""
    uniform = nn.functional.normalize(torch.empty(rows, sides).exponential_(), p=1, dim=1)
    return torch.where(
        torch.rand(rows, 1) < 0.5, uniform, _favouring(torch.randint(sides, (rows,)), sides, torch.rand(rows, 1))
    )


def _favouring(side: Tensor, sides: int, weight: Tensor | float) -> Tensor:
    return torch.where(nn.functional.one_hot(side, sides).bool(), weight, (1 - weight) / (sides - 1))


def on_grid(rows: Sequence[Tensor], sides: int) -> tuple[Tensor, ...]:
    """Each row once for each scored weight, with that preference. The rows take turns to favour a side."""
    preferences = torch.cat([_favouring(torch.arange(len(rows[0])) % sides, sides, each) for each in SCORED])
    return *(torch.cat([each] * len(SCORED)) for each in rows), preferences


def train(
    job: ControllableJob,
    rows: Sequence[Tensor],
    val: Sequence[Tensor],
    residuals: Tensor | None,
    item: tuple[float, bool],
) -> sdk.Fitted[Correction]:
    (count, features), sides = rows[0].shape, val[3].shape[1]
    decay, with_ramps = item
    ramped = (rows[0].abs() < 1).any(0).nonzero()[:, 0].tolist() if with_ramps else []
    network = Correction(features, ramped, sides, rows[1].shape[1], job.width, job.control)
    network.centred = Centred(network.inputs(rows[0][:: 1 + count // 10_000]))

    def loss(network: Correction, x: Tensor, linear: Tensor, y: Tensor, given: Tensor | None = None) -> Tensor:
        preference = random_preferences(len(x), sides).to(x.device) if given is None else given
        return losses(linear + network(x, preference), y, preference, residuals).mean()

    return sdk.fit(network, rows, val, loss=loss, weight_decay=decay, **job.training(count))


@sdk.on_workers
def run(attempt: sdk.Attempt[ControllableJob], journal: sdk.Journal) -> dict[str, Any]:
    job, data = attempt.job, attempt.data
    start, classes = LinearStart.fit(data), data.preprocessor.classes
    rows, val = start.rows(data.train), on_grid(start.rows(data.val), len(classes) or 2)
    residuals = None if classes else torch.tensor(np.quantile(unseen_residuals(data), LEVELS)).float()
    fits = sdk.map(
        functools.partial(train, job, rows, val, residuals), itertools.product(job.weight_decay, (False, True))
    )
    for number, fitted in enumerate(fits, start=1):
        fitted.log(journal, f"network-{number}")

    shares = shares_of(
        [in_batches(each.model, val[0], val[3]) for each in fits],
        lambda found: losses(val[1] + found, val[2], val[3], residuals).view(len(SCORED), -1).mean(0),
    )
    shape = {"shares": list(filter(None, shares)), "residuals": None if residuals is None else residuals.tolist()}
    kept = nn.ModuleList(each.model for each, share in zip(fits, shares, strict=True) if share)
    ramped = [each.ramped for each in kept]
    model = Controllable(
        data.preprocessor, width=job.width, control=job.control, ramped=ramped, floor=floor_of(data), **shape
    )
    model.network.update({"start": start, "corrections": kept})
    model.save(sdk.model_folder(attempt.folder))

    attempt.folder.artifacts.write_json("certificate.json", certificate := certify(job, data, model))
    names = ("linear", "boosting")
    baselines = dict(zip(names, sdk.map(functools.partial(baseline, data), names), strict=True))
    facts = {"networks": len(kept), "certified_rows": certificate["rows"], "curve": certificate["curve"][:_MOST_POINTS]}
    return scores(data, model.decider) | facts | {"baselines": baselines}
