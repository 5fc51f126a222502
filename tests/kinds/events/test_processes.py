from dataclasses import replace

import numpy as np
import pytest
import simulations
import torch
from scipy import integrate

from raykiln.kinds.events import hawkes
from raykiln.kinds.events.hawkes import Hawkes
from raykiln.kinds.events.kind import Residual
from raykiln.kinds.events.log import Log
from raykiln.kinds.events.neural import Network
from raykiln.kinds.events.process import Process, next_event

BASE, CHILDREN = np.array([0.2, 0.1]), np.array([[0.3, 0.1], [0.2, 0.4]])
KNOWN = Hawkes(BASE, CHILDREN[None], np.array([1.5]))


def log_of(frame):
    return Log.of(*(frame[name].to_numpy() for name in ("sequence", "time", "type")), 2)[0]


def simulated(sequences=3, length=200, digits=1):
    """With ties, and sequences of several windows."""
    return simulations.hawkes(BASE, CHILDREN, 1.5, sequences, length, 0).round(digits)


@pytest.fixture(params=["neural", "residual"])
def process(request):
    torch.manual_seed(0)
    network = Network(2, 2, 8)
    network.start_from(BASE, np.array([0.3, 5.0]), may_rise=True)
    network.head.reset_parameters()
    return Process(KNOWN, 0.0, network) if request.param == "neural" else Process(KNOWN, 0.5, network, Residual())


def test_the_weights_have_the_known_values():
    x = np.array([-0.9, -0.5, -0.25, 0, 0.25, 0.5, 1, 2])
    assert hawkes.weights(x + 1, 0.5, 2) == pytest.approx(
        [0, 0.6344465, 0.9665045, 1, 0.9756098, 0.9230769, 0.4102564, 0], abs=1e-7
    )
    assert hawkes.weights(np.array([0.443731, 1.896030, 0, 1 - 1e-12]), 0.5, 2) == pytest.approx(
        [0.5, 0.5, 0, 1], abs=1e-5
    )


def test_three_events_have_the_known_likelihood():
    log = Log.of(np.zeros(3), np.array([0.0, 1, 3]), np.array([0, 1, 0]), 2)[0]
    intensities, integrals = KNOWN.terms(log)
    assert [*intensities[1:], *integrals[1:]] == pytest.approx([0.1669391, 0.2124671, 0.6884349, 1.1811171], abs=1e-7)
    assert 2 * Process(KNOWN).log_likelihood(log) == pytest.approx(-5.2086466, abs=1e-7)


def test_the_one_pass_equals_sums_over_all_strictly_earlier_events():
    log = log_of(simulated())
    ages = log.times[:, None] - log.times
    earlier = (ages > 0) & (log.starts[:, None] == log.starts)
    expected = BASE[log.types] + (earlier * CHILDREN[log.types][:, log.types] * 1.5 * np.exp(-1.5 * ages.clip(0))).sum(
        1
    )
    intensities, integrals = KNOWN.terms(log)
    assert log.tied_share() > 0.03 and intensities == pytest.approx(expected)
    ends = np.r_[np.flatnonzero(log.first)[1:], len(log)] - 1
    born = earlier[ends] * CHILDREN.sum(0)[log.types] * -np.expm1(-1.5 * ages[ends].clip(0))
    assert integrals.sum() == pytest.approx(BASE.sum() * log.times[ends].sum() + born.sum())


def test_no_excitation_gives_the_poisson_score():
    log = log_of(simulated())
    counts = np.bincount(log.types[log.scored])
    expected = (counts @ np.log(counts / log.gaps.sum()) - counts.sum()) / counts.sum()
    for each in (Hawkes.fit(log, np.zeros(0)), Hawkes(log.rates(), np.zeros((1, 2, 2)), np.ones(1))):
        assert Process(each).log_likelihood(log) == pytest.approx(expected)


def test_a_fit_finds_the_true_process_under_which_half_of_the_events_are_residual():
    log = log_of(simulated(20, 2000, 9))
    train, val = log.part(log.starts < len(log) / 2), log.part(log.starts >= len(log) / 2)
    found = Hawkes.fit(log, hawkes.choose_decays(train, val))
    assert found.children.sum(0) == pytest.approx(CHILDREN, abs=0.04) and found.base == pytest.approx(BASE, abs=0.02)
    assert np.mean(Process(KNOWN).weights(log, Residual()) < 0.5) == pytest.approx(0.5085, abs=0.01)


def test_a_later_event_and_another_sequence_change_nothing(process):
    frame = simulated()
    whole, kept = log_of(frame), frame.query("sequence == 0 and time < 150")
    for found, expected in zip(process.terms(log_of(kept)), process.terms(whole), strict=True):
        assert found == pytest.approx(expected[: len(kept)], rel=1e-5)
    events = np.arange(len(kept))
    assert process.forecast(log_of(kept), events).mean_wait == pytest.approx(
        process.forecast(whole, events).mean_wait, rel=1e-5
    )
    assert process.weights(log_of(kept), Residual()) == pytest.approx(process.weights(whole, Residual())[events])


def test_the_integral_and_the_forecast_match_quadrature_of_the_scored_intensity(process):
    """Each of many copies of one history gets one more event, at another wait or of another type."""
    history, waits = log_of(simulated(1, 40)), np.r_[1e-12, np.geomspace(1e-4, 150, 400)]
    count, last = len(history) + 1, history.times[-1]
    times = np.concatenate([np.r_[history.times, last + wait] for _ in range(2) for wait in waits])
    types = np.concatenate([np.r_[history.types, kind] for kind in range(2) for _ in waits])
    terms = process.terms(Log.of(np.arange(len(times)) // count, times, types, 2)[0])
    rates, integrals = (each[count - 1 :: count].reshape(2, -1) for each in terms)
    assert integrals[0] == pytest.approx(
        integrate.cumulative_simpson(rates.sum(0), x=waits, initial=0), rel=1e-4, abs=1e-8
    )
    found, surviving = process.forecast(history, np.array([count - 2])), np.exp(-integrals[0])
    assert found.probabilities[0] == pytest.approx(integrate.simpson(rates * surviving, x=waits), rel=1e-3)
    assert found.mean_wait[0] == pytest.approx(integrate.simpson(surviving, x=waits), rel=1e-3)
    assert found.median_wait[0] == pytest.approx(np.interp(np.log(2), integrals[0], waits), rel=1e-2)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_poisson_forecast_is_the_closed_form(unit):
    found = next_event(np.array([[1.0, 3.0]]) * unit, np.zeros((1, 2, 0)), np.zeros(0))
    assert [*found.probabilities[0], *found.mean_wait * unit, *found.median_wait * unit] == pytest.approx(
        [0.25, 0.75, 0.25, np.log(2) / 4], rel=1e-5
    )


def test_the_order_of_tied_types_changes_no_intensity(process):
    log = log_of(simulated())
    changed = replace(
        log,
        types=np.where(
            np.arange(len(log)) == (tied := np.flatnonzero(log.scored & (log.gaps == 0))[0]) - 1,
            1 - log.types,
            log.types,
        ),
    )
    assert process.terms(changed)[0][tied] == pytest.approx(process.terms(log)[0][tied])
