"""Train the dial on a random preference for each row, score it beside moved thresholds, and certify it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.table.controllable.costs import SCORED, Decide, certified_curve, mean_cost
from raykiln.kinds.table.controllable.kind import ControllableJob
from raykiln.kinds.table.controllable.model import LEVELS, Controllable, Correction, decisions, shift, truths
from raykiln.kinds.table.linear_start import Centred, LinearStart, in_batches, shares_of


def losses(outputs: Tensor, y: Tensor, preference: Tensor, residuals: Tensor | None) -> Tensor:
    outputs = outputs + shift(preference, None if residuals is None else residuals.to(outputs.device))
    if residuals is None:
        return preference.gather(1, y[:, None])[:, 0] * nn.functional.cross_entropy(outputs, y, reduction="none")
    return torch.maximum(preference[:, :1] * (y - outputs), preference[:, 1:] * (outputs - y))[:, 0]


def random_preferences(rows: int, sides: int) -> Tensor:
    """Dirichlet(1), which is uniform over all preferences."""
    return nn.functional.normalize(torch.empty(rows, sides).exponential_(), p=1, dim=1)


def on_grid(rows: Sequence[Tensor], sides: int) -> tuple[Tensor, ...]:
    """Each row once for each scored weight, with that preference. The rows take turns to favour a side."""
    favoured = nn.functional.one_hot(torch.arange(len(rows[0])) % sides, sides).bool()
    preferences = torch.cat([torch.where(favoured, w, (1 - w) / (sides - 1)) for w in SCORED])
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


def scores(data: sdk.Splits, decider: Callable[[np.ndarray], Decide]) -> dict[str, float]:
    sides, splits = len(data.preprocessor.classes) or 2, {"val_mean_cost": data.val, "test_mean_cost": data.test}
    return {
        name: mean_cost(truths(data.preprocessor, each.frame), decider(each.x), sides)
        for name, each in splits.items()
        if each
    }


def baseline(data: sdk.Splits, name: str) -> dict[str, float]:
    """Classes move a threshold. For amounts, the linear model moves to its residuals' quantile, and boosting fits each."""
    x, y = data.train.x, data.train.y
    fitted = functools.cache(lambda: sdk.fit_baseline(data, name))

    @functools.cache
    def boosted(level: float) -> Any:
        leaf = int(np.clip(len(y) // 20, 2, 20))
        return HistGradientBoostingRegressor(loss="quantile", quantile=level, min_samples_leaf=leaf).fit(x, y)

    def outputs(rows: np.ndarray, level: float) -> np.ndarray:
        if data.preprocessor.classes:
            return fitted().predict_proba(rows)
        if name == "boosting":
            return boosted(level).predict(rows)
        return fitted().predict(rows) + np.quantile(y - fitted().predict(x).ravel(), level)

    return scores(data, lambda rows: lambda each: decisions(data.preprocessor, outputs(rows, each[0]), each))


def certify(job: ControllableJob, data: sdk.Splits, model: Controllable) -> dict[str, Any]:
    frame, preprocessor, largest = (data.reserved or data.test).frame, data.preprocessor, 1.0  # type: ignore[union-attr]
    if job.data.group:  # The rows of a group are not independent, so one of them speaks for it.
        frame = frame.sample(frac=1, random_state=0).drop_duplicates(job.data.group)
    if not preprocessor.classes:
        y, decide = truths(preprocessor, data.val.frame), model.decider(data.val.x)
        gaps = [np.abs(y - decide(np.array(each))) for each in ((0.05, 0.95), (0.95, 0.05))]
        largest = float(np.quantile(gaps, 0.99)) or 1.0
    decide = model.decider(preprocessor.x(frame))
    curve = certified_curve(truths(preprocessor, frame), decide, model.sides, job.certificate.confidence, largest)
    facts = {"confidence": job.certificate.confidence, "rows": len(frame), "classes": preprocessor.classes}
    return facts | {"clipped_at": None if preprocessor.classes else largest, "curve": curve}


@sdk.on_workers
def run(attempt: sdk.Attempt[ControllableJob], journal: sdk.Journal) -> dict[str, Any]:
    job, data = attempt.job, attempt.data
    start, classes = LinearStart.fit(data), data.preprocessor.classes
    rows, val = start.rows(data.train), on_grid(start.rows(data.val), len(classes) or 2)
    residuals = None if classes else torch.tensor(np.quantile((rows[2] - rows[1]).numpy(), LEVELS)).float()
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
    model = Controllable(data.preprocessor, width=job.width, control=job.control, ramped=ramped, **shape)
    model.network.update({"start": start, "corrections": kept})
    model.save(sdk.model_folder(attempt.folder))

    attempt.folder.artifacts.write_json("certificate.json", certificate := certify(job, data, model))
    names = ("linear", "boosting")
    baselines = dict(zip(names, sdk.map(functools.partial(baseline, data), names), strict=True))
    facts = {"networks": len(kept), "certified_rows": certificate["rows"], "curve": certificate["curve"]}
    return scores(data, model.decider) | facts | {"baselines": baselines}
