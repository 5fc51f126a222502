"""A `causal.counterfactual` run: choose the flow's form by validation, and train it from several seeds."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from raykiln import sdk
from raykiln.kinds.causal.counterfactual.additive import AdditiveNoise
from raykiln.kinds.causal.counterfactual.columns import Cases
from raykiln.kinds.causal.counterfactual.flow import Flow, Layers, Whitening, has_heavy_tails
from raykiln.kinds.causal.counterfactual.kind import CounterfactualJob
from raykiln.kinds.causal.counterfactual.model import CausalModel

_LEAST_STEPS, _LEAST_EPOCHS = 800, 25
_SHOWN_CELLS, _SHOWN_EFFECTS = 5000, 100


class Form(NamedTuple):
    spline: bool
    tamed: bool


class Trained(NamedTuple):
    flow: Flow
    fitted: sdk.Fitted[Layers]
    val_loss: float


def train(job: CounterfactualJob, width: int, splits: list[tuple[np.ndarray, np.ndarray]], form: Form) -> Trained:
    values, context = splits[0]
    whitening = Whitening(*(sizes := (values.shape[1], context.shape[1])))
    whitening.fit(values, context, tamed=form.tamed)
    rows, val = ((*whitening(torch.tensor(v), torch.tensor(c)), c) for v, c in splits)
    batch = int(np.clip(len(values) // 32, 256, 2048))
    fitted = sdk.fit(
        Layers(*sizes, job.layers, width, spline=form.spline),
        rows,
        val,
        loss=lambda layers, whitened, log_slope, context: -(layers.log_density(whitened, context) + log_slope).mean(),
        steps=max(_LEAST_STEPS, _LEAST_EPOCHS * len(values) // batch) if job.steps == "auto" else job.steps,
        batch=batch,
        lr=job.lr,
        weight_decay=0.01,
        cosine=True,
        clip=1.0,
        patience=60,
    )
    return Trained(Flow(whitening, fitted.model), fitted, fitted.best.val_loss or 0.0)


@sdk.on_workers
def run(attempt: sdk.Attempt[CounterfactualJob], journal: sdk.Journal) -> dict[str, Any]:
    job, cases = attempt.job, attempt.data
    variables = cases.variables
    splits = [variables.arrays(each) for each in (cases.train, cases.val)]
    width = max(64, 4 * len(variables.modelled)) if job.width == "auto" else job.width
    splines = (False, True) if job.flow == "auto" else (job.flow == "spline",)
    forms = [
        Form(*each) for each in itertools.product(splines, (False, True)[: 1 + has_heavy_tails(splits[0][0]).any()])
    ]
    one = functools.partial(train, job, width, splits)
    form, first = min(zip(forms, sdk.map(one, forms, name="forms"), strict=True), key=lambda each: each[1].val_loss)
    trained = [first, *sdk.map(one, [form] * (job.seeds - 1), name="seeds")]
    for number, each in enumerate(trained, start=1):
        each.fitted.log(journal, f"seed-{number}")

    model = CausalModel(
        variables=variables.model_dump(), seeds=job.seeds, layers=job.layers, width=width, spline=form.spline
    )
    model.network = nn.ModuleList(each.flow for each in trained)
    model.save(sdk.model_folder(attempt.folder))
    additive = AdditiveNoise.fit(cases)
    attempt.folder.artifacts.write_json("what-if.json", _what_if(model, additive, cases))
    baselines = {"additive_noise": {"val_log_likelihood": additive.log_likelihood(*splits[1])}}
    return score(model, job, cases) | {"flow": "spline" if form.spline else "affine", "baselines": baselines}


def score(model: CausalModel, job: CounterfactualJob, cases: Cases) -> dict[str, float]:
    return {"val_log_likelihood": model.evaluate([cases.val])["log_likelihood"]}


def _what_if(model: CausalModel, additive: AdditiveNoise, cases: Cases) -> dict[str, Any]:
    """What raising each column by half its standard deviation does to each later one, in some validation rows."""
    names, effects = cases.variables.modelled, []
    frame = cases.val.head(_SHOWN_CELLS // max(len(names), 10))
    values, context = cases.variables.arrays(frame)
    for cause, name in enumerate(names[:-1][: 1 + _SHOWN_EFFECTS // len(names)]):
        raised = values[:, cause] + (rise := float(f"{additive.scale[cause] / 2:.2g}"))
        found = model.predict(frame.assign(**{f"{name} raised": raised}), do={name: f"{name} raised"})
        changes, simple = found[names].to_numpy() - values, additive.counterfactual(values, context, {cause: raised})
        effects += [
            {
                "raise": name,
                "by": rise,
                "changes": names[later],
                "on average": changes[:, later].mean(),
                "in 8 rows of 10": np.quantile(changes[:, later], [0.1, 0.9]).tolist(),
                "by additive noise": np.mean(simple[:, later] - values[:, later]),
                "disagreement": found[f"disagreement_{names[later]}"].mean(),
                "extrapolates": found["extrapolates"].mean(),
            }
            for later in range(cause + 1, len(names))
        ]
    with torch.no_grad():
        noises = np.sort(model.network[0].noise(torch.tensor(values), torch.tensor(context)).numpy(), 0).T.tolist()
    return {"names": cases.variables.names, "effects": effects, "noise": dict(zip(names, noises, strict=True))}
