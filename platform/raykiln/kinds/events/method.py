"""An `events` run: Hawkes, then the residual weights, then the networks. The best arm becomes the model."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.events import neural
from raykiln.kinds.events.hawkes import Hawkes, choose_decays, time_scales
from raykiln.kinds.events.kind import EventsJob
from raykiln.kinds.events.log import Log
from raykiln.kinds.events.model import EventModel
from raykiln.kinds.events.process import Process
from raykiln.kinds.events.reading import Logs

_NETWORK_DECAYS = 6
_LEVELS = np.linspace(0.01, 0.99, 50)


def with_network(job: EventsJob, logs: Logs, process: Process) -> tuple[Process, sdk.Fitted[neural.Network]]:
    """The network starts at the rates that the Hawkes process's share leaves."""
    network = neural.Network(logs.train.type_count, _NETWORK_DECAYS, job.width)
    rates = logs.train.rates() * max(1 - process.share, 0.01)
    network.start_from(rates, time_scales(logs.train, _NETWORK_DECAYS), may_rise=not logs.train.is_coarse())

    def task(log: Log) -> neural.Task:
        reading = process.reading(log)
        if job.residual.training == "apart":
            return neural.Task(reading, np.zeros(len(log)), np.zeros(len(log)), reading.is_read & log.is_real)
        intensities, integrals = process.hawkes.terms(log)
        return neural.Task(reading, process.share * intensities, process.share * integrals, log.is_real)

    fitted = neural.train(network, (task(logs.train), task(logs.held_out["val"])), job.steps, job.lr)
    return replace(process, network=fitted.model), fitted


@sdk.on_workers
def run(attempt: sdk.Attempt[EventsJob], journal: sdk.Journal) -> dict[str, Any]:
    job, logs = attempt.job, attempt.data
    train, val = logs.train, logs.held_out["val"]
    hawkes = Hawkes.fit(train, choose_decays(train, val) if job.decays == "auto" else np.array(job.decays))
    arms = {"poisson": Process(Hawkes.fit(train, np.zeros(0))), "hawkes": Process(hawkes)}
    residual_share = float(np.mean(arms["hawkes"].weights(train, job.residual)[train.counted] < job.residual.threshold))
    starts = {"neural": Process(hawkes, 0.0), "residual": Process(hawkes, 1 - residual_share, residual=job.residual)}
    trained = sdk.map(functools.partial(with_network, job, logs), starts.values())
    for name, (process, fitted) in zip(starts, trained, strict=True):
        arms[name] = process
        fitted.log(journal, name)

    scores = {
        name: {f"{split}_log_likelihood": arm.log_likelihood(log) for split, log in logs.held_out.items()}
        for name, arm in arms.items()
    }
    served = max(scores, key=lambda name: scores[name]["val_log_likelihood"]) if job.serve == "auto" else job.serve
    EventModel(logs.layout, arms[served], job.residual).save(sdk.model_folder(attempt.folder))
    attempt.folder.artifacts.write_json("excitation.json", _excitation(hawkes, logs))
    attempt.folder.artifacts.write_json("gaps.json", {name: _calibration(arm, val) for name, arm in arms.items()})
    return scores[served] | {
        "served": served,
        "time_unit": logs.layout.unit or "the file's own",
        "decays": hawkes.decays.tolist(),
        "residual_share": residual_share,
        "spectral_radius": float(np.abs(np.linalg.eigvals(hawkes.children.sum(0))).max()),
        "baselines": scores,
    }


def _excitation(hawkes: Hawkes, logs: Logs) -> dict[str, Any]:
    children = hawkes.children.sum(0)
    delays = np.tensordot(1 / hawkes.decays, hawkes.children, 1) / np.maximum(children, 1e-300)
    arrays = {"children": children, "delays": delays, "base": hawkes.base, "rates": logs.train.rates()}
    return {"types": logs.layout.types} | {name: each.tolist() for name, each in arrays.items()}


def _calibration(process: Process, log: Log) -> list[list[float]]:
    """Under the true process, the chance of a shorter gap than the one that came is uniform.

    A silence at the end says only that its gap was longer, so the shares are Kaplan and Meier's.
    """
    chances = -np.expm1(-process.terms(log)[1][log.scored])
    order = np.argsort(chances)
    longer = np.r_[1, np.cumprod(1 - log.is_real[log.scored][order] / np.arange(len(order), 0, -1))]
    return np.column_stack([_LEVELS, 1 - longer[np.searchsorted(chances[order], _LEVELS)]]).tolist()
