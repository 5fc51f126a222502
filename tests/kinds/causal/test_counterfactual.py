import numpy as np
import pandas as pd
import pytest
import simulations
import torch
from scipy import stats

import raykiln
from raykiln.kinds.causal.counterfactual.flow import Flow, Layers, Whitening
from support.table_runs import refusal, run_on, with_cell

KIND, ORDER = "causal.counterfactual", list("abcd")
FRAME = simulations.causal_model(np.random.default_rng(0).normal(size=(4, 2000)))


@pytest.fixture(params=[(False, 0), (True, 2)], ids=["affine", "spline, tamed, with context"])
def untrained(request):
    """A flow with random weights, and some rows with their context."""
    torch.manual_seed(0)
    spline, features = request.param
    values, context = (
        FRAME.assign(c=np.exp(FRAME["c"]) if spline else FRAME["c"]).to_numpy(),
        torch.randn(2000, features).double(),
    )
    whitening, layers = Whitening(4, features), Layers(4, features, 3, 16, spline=spline)
    whitening.fit(values, context.numpy(), tamed=spline)
    for each in layers.parameters():
        each.data += 0.1 * torch.randn_like(each)
    return Flow(whitening, layers).requires_grad_(False), torch.tensor(values[:20]), context[:20]


def test_the_simulated_model_has_the_known_counterfactual():
    noise = np.array([[0], [0], [1], [0]])
    assert simulations.causal_model(noise).iloc[0].tolist() == pytest.approx([0, 0, 0.6, 0.3])
    assert simulations.causal_model(noise, np.ones(1)).iloc[0].tolist() == pytest.approx([0, 1, 1.868665, 1.775804])


def test_the_jacobian_is_lower_triangular_with_a_positive_diagonal_and_gives_the_density(untrained):
    flow, values, context = untrained
    jacobian = torch.autograd.functional.jacobian(lambda row: flow.noise(row, context[:1])[0], values[:1])[:, 0]
    assert (jacobian.triu(1) == 0).all() and (jacobian.diagonal() > 0).all() and (jacobian[3, :3] != 0).all()
    expected = stats.norm.logpdf(flow.noise(values, context)[0]).sum() + jacobian.logdet().item()
    assert flow.log_density(values, context)[0].item() == pytest.approx(expected)


def test_interventions_keep_what_they_must(untrained):
    flow, values, context = untrained

    def do(rows, **columns):
        return flow.counterfactual(rows, context, context, {ORDER.index(name): each for name, each in columns.items()})[
            0
        ]

    torch.testing.assert_close(do(values, b=values[:, 1]), values)
    changed = do(values, b=(b := values[:, 1] + 0.5))
    assert (
        (changed[:, 0] == values[:, 0]).all() and (changed[:, 1] == b).all() and (changed[:, 2:] != values[:, 2:]).all()
    )
    torch.testing.assert_close(flow.noise(changed, context)[:, 2:], flow.noise(values, context)[:, 2:])
    c = values[:, 2].flip(0)
    torch.testing.assert_close(do(values, c=c, b=b), do(changed, c=c))


def test_a_trained_model_answers_for_each_row_in_any_units_and_flags_extrapolation(tmp_path):
    def in_units(frame):
        return (frame * [1e-4, 1, 1e6, 1] + [0, 0, 1e9, 0]).rename(columns={"b": "dose.mg"})

    run = run_on(
        tmp_path,
        KIND,
        {"files": in_units(FRAME), "order": ["a", "dose.mg", "c", "d"]},
        flow="affine",
        seeds=2,
        steps=300,
        lr=0.01,
    )
    assert run.result["val_log_likelihood"] > run.result["baselines"]["additive_noise"]["val_log_likelihood"] + 0.1
    noise = (draw := np.random.default_rng(1)).normal(size=(4, 300))
    truth = in_units(simulations.causal_model(noise, 0.8 * noise[0] + 0.6 * draw.normal(size=300)))
    rows = in_units(simulations.causal_model(noise)).assign(planned=truth["dose.mg"])
    found = raykiln.predict(run, rows, options=["do.dose.mg=planned"])
    assert np.std((found["c"] - truth["c"]) / 1e6) < 0.17 and found["extrapolates"].mean() < 0.05
    assert (
        (found["a"] == rows["a"]).all() and (found["disagreement_a"] == 0).all() and (found["disagreement_d"] > 0).all()
    )
    flags = raykiln.predict(run, rows, do={"dose.mg": 1.5})["extrapolates"]
    assert flags[noise[0] < -0.8].all() and flags[noise[0] > 0.8].mean() < 0.2
    with pytest.raises(raykiln.InputError, match=r"do\.e: the model has no column"):
        raykiln.predict(run, rows, do={"e": 1})
    with pytest.raises(raykiln.InputError, match="Row 4 has an empty cell"):
        raykiln.predict(run, with_cell(rows, 3, "d", None), do={"a": 0})


def test_categories_at_the_head_can_be_set_but_not_past_another(tmp_path):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"site": draw.choice(["x", "y"], 600), "treated": draw.integers(2, size=600)})
    frame["size"] = 3 * frame["treated"] + (frame["site"] == "y") + draw.normal(size=600)
    run = run_on(
        tmp_path,
        KIND,
        {"files": frame, "context": "site", "order": ["treated", "size"]},
        seeds=2,
        steps=5,
        flow="affine",
    )
    changes = raykiln.predict(run, frame, do={"treated": 1})["size"] - frame["size"]
    assert changes.groupby(frame["treated"]).mean().tolist() == pytest.approx([3, 0], abs=0.3)
    assert raykiln.predict(run, frame, do={"treated": 0.5})["extrapolates"].all()
    assert raykiln.predict(run, frame.head(2).assign(site=["x", "new"]))["extrapolates"].tolist() == [False, True]
    with pytest.raises(raykiln.InputError, match="may change 'treated'"):
        raykiln.predict(run, frame, do={"site": "x"})
    with pytest.raises(raykiln.InputError, match="none of its categories"):
        raykiln.predict(run, frame, do={"site": "z", "treated": 0})


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (FRAME.assign(c=FRAME["c"].clip(lower=0)), "'c' is 0 in"),
        (FRAME.assign(d=FRAME["d"] > 0), "'d' holds categories"),
        (FRAME.assign(b=2.5), "'b' is the same in every row"),
        (with_cell(FRAME, 8, "c", None), "files.csv:10 has an empty cell"),
        (FRAME.head(20), "has 20 rows"),
        (FRAME.drop(columns="c"), "no column 'c'"),
    ],
)
def test_columns_that_a_flow_cannot_invert_are_refused(tmp_path, frame, words):
    assert words in refusal(tmp_path, KIND, {"files": frame, "order": ORDER})


def test_a_sweep_over_the_order_is_refused(tmp_path):
    tune = {"space": {"data.order": "grid([a, b, c, d], [d, c, b, a])"}}
    assert "no likelihood can confirm" in refusal(tmp_path, KIND, {"files": FRAME, "order": ORDER}, tune=tune)
