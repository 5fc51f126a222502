import numpy as np
import pandas as pd
import pytest
import simulations
import torch
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict

import raykiln
from raykiln import sdk
from raykiln.kinds.table.controllable import costs
from raykiln.kinds.table.controllable.baselines import unseen_residuals
from raykiln.kinds.table.controllable.method import random_preferences
from raykiln.kinds.table.controllable.model import Correction
from support.table_runs import refusal, run_on, with_cell

KIND, QUICK = "table.controllable", {"weight_decay": 0.01, "steps": 250}


def test_the_bands_have_the_known_ends():
    assert costs.hoeffding_half_width(2000, 0.05 / 200) == pytest.approx(0.0455358, abs=1e-7)
    assert costs.clopper_pearson(100, 2000, 0.05 / 44).high == pytest.approx(0.0666472, abs=1e-7)
    assert 0.05 + costs.hoeffding_half_width(2000, 0.05 / 44) == pytest.approx(0.0911701, abs=1e-7)
    assert (costs.clopper_pearson(0, 9, 0.01).low, costs.clopper_pearson(9, 9, 0.01).high) == (0, 1)


@pytest.mark.parametrize("errors", [0, 100, 1000, 2000])
def test_the_entropy_band_lies_between_the_exact_one_and_the_usual_one(errors):
    found = costs.hoeffding(3.0 * (np.arange(2000) < errors), 1.0, 0.001)
    exact, width = costs.clopper_pearson(errors, 2000, 0.001), costs.hoeffding_half_width(2000, 0.001)
    assert found.value - width <= found.low <= exact.low + 1e-9
    assert exact.high - 1e-9 <= found.high <= found.value + width


def test_the_bands_hold_together_at_their_rate_and_no_wider_than_they_need():
    draw, held = np.random.default_rng(0), []
    for _ in range(60):
        y = (draw.random(300) < 0.3).astype(int)
        x = y + draw.normal(size=300)
        curve = costs.certified_curve(y, lambda each, x=x: 1 * (x > 2 - 3 * each[1]), 2, 0.5, 1.0)
        cuts = 2 - 3 * np.array(costs.CERTIFIED)
        truths = zip(curve, stats.norm.cdf(cuts - 1), stats.norm.sf(cuts), strict=True)
        held.append(
            all(
                p["misses"].low <= a <= p["misses"].high and p["false_alarms"].low <= b <= p["false_alarms"].high
                for p, a, b in truths
            )
        )
    assert 0.5 <= np.mean(held) < 1


def test_a_class_with_no_rows_gets_no_band():
    curve = costs.certified_curve(np.array([0, 1, 1, 0]), lambda each: np.zeros(4, int), 3, 0.95, 1.0)
    assert {point["side"] for point in curve if point["misses"] is None} == {2}


def test_the_mean_cost_is_that_of_misses_and_false_alarms():
    y, decided = np.array([1, 1, 0, 0, 0]), np.array([0, 1, 1, 1, 0])
    assert costs.mean_cost(y, lambda each: decided, 2) == pytest.approx(
        np.mean([(w + 2 * (1 - w)) / 5 for w in costs.SCORED])
    )


@pytest.mark.parametrize("control", ["embedding", "hypernetwork"])
def test_a_dial_finds_the_optimum_of_two_squares(control):
    def loss(network, x):
        weights = random_preferences(len(x), 2)
        return (weights * (network(x, weights) - torch.tensor([1.0, -1.0])) ** 2).sum(1).mean()

    torch.manual_seed(0)
    dial = sdk.fit(
        Correction(1, [], 2, 1, 32, control), (torch.zeros(256, 1),), None, loss=loss, steps=500, lr=0.01, cosine=True
    ).model
    w = torch.linspace(0, 1, 11)
    assert dial(torch.zeros(11, 1), torch.stack([w, 1 - w], 1))[:, 0].tolist() == pytest.approx(
        (2 * w - 1).tolist(), abs=0.05
    )


def test_a_preference_over_amounts_gives_that_quantile(tmp_path):
    draw = np.random.default_rng(0)
    x = draw.uniform(0, 1, 3000)
    run = run_on(
        tmp_path,
        KIND,
        {"train": pd.DataFrame({"x": x, "y": 1e4 * (5 + x * draw.normal(size=3000))}), "target": "y"},
        **QUICK,
    )
    assert run.result["val_mean_cost"] < run.result["baselines"]["linear"]["val_mean_cost"]
    new = pd.DataFrame({"x": [0.2, 0.8]})
    for preference, quantile in (([9, 1], 0.9), ([1, 4], 0.2), (None, 0.5)):
        expected = 1e4 * (5 + new["x"] * stats.norm.ppf(quantile))
        assert raykiln.predict(run, new, preference=preference)["prediction"].tolist() == pytest.approx(
            expected.tolist(), abs=1300
        )


def test_a_costly_class_is_chosen_more_often_and_the_certificate_has_rows_of_its_own(tmp_path):
    rows = simulations.subscribers(1000, 0)
    run = run_on(tmp_path, KIND, {"train": rows, "target": "left"}, **QUICK)
    plan = run.record.plan
    assert plan["train_rows"] + plan["val_rows"] + run.result["certified_rows"] == 1000
    shares = [
        np.mean(raykiln.predict(run, rows, preference=each)["prediction"] == "yes")
        for each in ([1, 0], [5, 1], [1, 1], [1, 5], [0, 1])
    ]
    assert shares == sorted(set(shares)) and (shares[0], shares[-1]) == (0, 1)
    decided = raykiln.predict(run, rows, preference=[2, 10])["prediction"]
    by_hand = np.mean((decided != rows["left"]) * np.where(rows["left"] == "yes", 10, 2))
    assert raykiln.evaluate(run, rows, preference=[2, 10])["cost"] == pytest.approx(by_hand)
    with pytest.raises(raykiln.InputError, match=r"preference: needs 2 numbers.*no, yes"):
        raykiln.predict(run, rows, preference=[1, 2, 3])


def test_one_row_of_each_group_certifies_even_beside_test_rows(tmp_path):
    rows = simulations.subscribers(400, 0).assign(home=np.arange(400) // 4)
    run = run_on(
        tmp_path, KIND, {"train": rows, "test": rows, "target": "left", "group": "home"}, steps=2, weight_decay=0
    )
    assert 4 * run.result["certified_rows"] == run.record.plan["reserved_rows"]


def test_rows_that_were_used_cannot_certify(tmp_path):
    rows = simulations.firings(100, 0)
    assert "can certify nothing" in refusal(
        tmp_path, KIND, {"train": rows, "test": rows.head(50), "target": "strength"}
    )


def test_a_mistyped_target_moves_no_quantile_and_a_positive_amount_stays_so(tmp_path):
    draw = np.random.default_rng(0)
    rows = pd.DataFrame({"x": draw.normal(size=600)}).assign(y=lambda each: np.exp(each["x"] / 2) * draw.random(600))
    run = run_on(tmp_path, KIND, {"train": with_cell(rows, 0, "y", 99999), "val": rows, "target": "y"}, steps=5)
    assert "train.csv:2" in run.warnings()[0]
    low, high = (raykiln.predict(run, rows, preference=each)["prediction"] for each in ([1, 9], [9, 1]))
    assert np.mean(high > rows["y"]) == pytest.approx(0.9, abs=0.04) and low.min() == 0


def test_the_linear_residuals_are_those_of_rows_that_were_left_out(tmp_path):
    simulations.noisy_line(50, 0).drop(columns="label").to_csv(file := tmp_path / "rows.csv", index=False)
    data = sdk.load_splits(sdk.PredictiveData(train=str(file), target="y"))
    ridge, (x, y) = Ridge(sdk.fit_baseline(data, "linear").alpha_), (data.train.x, data.train.y)
    assert unseen_residuals(data) == pytest.approx(y - cross_val_predict(ridge, x, y, cv=len(y)))


def test_several_targets_are_refused(tmp_path):
    assert "Name one" in refusal(tmp_path, KIND, {"train": simulations.formula(50, 0), "target": ["x", "f"]})
