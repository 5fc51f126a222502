import doubleml
import numpy as np
import pandas as pd
import pytest
import simulations
from simulations import COURSE
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler
from statsmodels.api import OLS, add_constant

from raykiln.kinds.causal.ate import estimators, overlap
from raykiln.kinds.causal.ate.folds import folds_of
from raykiln.kinds.causal.learners import Learned, boosted_trees, learn, trees_of, undersmoothed
from support.table_runs import run_on

LALONDE = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
PENSIONS = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]


@pytest.mark.parametrize("estimator", ["aipw", "att", "plr"])
def test_a_run_equals_doubleml_given_its_own_predictions(tmp_path, estimator):
    frame = simulations.course(500, 0)
    run = run_on(tmp_path, "causal.ate", {"files": frame, **COURSE}, estimator=estimator, learner="linear")
    rows = pd.read_parquet(run.folder.artifacts.path("rows.parquet"))
    assert rows["line"].tolist() == list(range(2, 502)) * 3
    data = doubleml.DoubleMLData(frame[["age", "course", "income"]], "income", "course")
    if estimator == "plr":
        peer, names = doubleml.DoubleMLPLR(data, DummyRegressor(), DummyClassifier(), n_rep=3), {"ml_l": "outcome"}
    else:
        score, names = (
            {"aipw": "ATE", "att": "ATTE"}[estimator],
            {"ml_g0": "outcome_untreated", "ml_g1": "outcome_treated"},
        )
        peer = doubleml.DoubleMLIRM(data, DummyRegressor(), DummyClassifier(), n_rep=3, score=score)
    peer.fit(
        external_predictions={
            "course": {
                key: rows[name].to_numpy().reshape(3, -1).T for key, name in (names | {"ml_m": "propensity"}).items()
            }
        }
    )
    assert [run.result["estimate"], run.result["standard_error"]] == pytest.approx([peer.coef[0], peer.se[0]], rel=1e-9)


@pytest.mark.parametrize(
    ("file", "columns", "naive", "aipw", "plr"),
    [
        ("401k", ["e401", "net_tfa", *PENSIONS], 19_559.34, (1747.40, 3797.46), (6135.80, 1467.64)),
        ("lalonde-experiment", ["treat", "re78", *LALONDE], 1794.34, (1550.98, 687.99), (1684.05, 664.47)),
        ("lalonde-cps", ["treat", "re78", *LALONDE], -8497.52, (-3646.33, 278.51), (1106.80, 639.22)),
    ],
)
def test_the_formulas_give_doublemls_figures_on_real_data(test_data, file, columns, naive, aipw, plr):
    values = pd.read_csv(test_data / f"causal/{file}.csv")[columns].to_numpy(float)
    treated, y, x, folds = values[:, 0] == 1, values[:, 1], values[:, 2:], np.arange(len(values)) % 5
    found = {name: np.zeros(len(y)) for name in ("propensity", "outcome_untreated", "outcome_treated")}
    found["outcome"] = cross_val_predict(LinearRegression(), x, y, cv=PredefinedSplit(folds))
    for own in (folds == fold for fold in range(5)):
        scaled = StandardScaler().fit(x[~own]).transform(x)
        found["propensity"][own] = (
            LogisticRegression(tol=1e-10, max_iter=1000)
            .fit(scaled[~own], treated[~own])
            .predict_proba(scaled[own])[:, 1]
        )
        for name, arm in (("outcome_untreated", ~treated), ("outcome_treated", treated)):
            found[name][own] = LinearRegression().fit(x[arm & ~own], y[arm & ~own]).predict(x[own])
    assert estimators.least_squares(treated, y, x[:, :0], None).estimate == pytest.approx(naive, abs=0.01)
    for name, expected in (("aipw", aipw), ("plr", plr)):
        assert estimators.solve(*estimators.scores(name, treated, y, found, 0.01)) == pytest.approx(expected, abs=0.05)
    assert ("aipw" in overlap.supported(treated, found["propensity"], 0.01)) == (file != "lalonde-cps")


@pytest.mark.parametrize("clustered", [False, True])
def test_the_regression_and_its_error_are_statsmodels(clustered):
    draw, groups = np.random.default_rng(0), np.arange(400) // 4
    x, treated = draw.normal(size=(400, 3)), (draw.random(100) < 0.4)[groups]
    y = x @ [1, 2, 3] + treated + draw.normal(size=100)[groups] + draw.normal(size=400)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}} if clustered else {"cov_type": "HC1"}
    peer = OLS(y, add_constant(np.column_stack([treated, x]))).fit(**options)
    found = estimators.least_squares(treated, y, x, groups if clustered else None)
    assert found == pytest.approx((peer.params[1], peer.bse[1]), rel=2e-3 if clustered else 1e-9)


def test_a_group_stays_in_one_fold_and_every_fold_has_both_arms():
    groups = np.random.default_rng(0).permutation(np.arange(600) // 3)
    treated = groups < 5
    folds = folds_of(treated, groups, 5, (0, 1))
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    assert set(folds[treated]) == set(folds[~treated]) == set(range(5))
    assert (folds != folds_of(treated, groups, 5, (0, 2))).any()


@pytest.mark.parametrize("is_classifier", [False, True])
def test_trees_as_arrays_predict_as_scikit_learn_does(is_classifier):
    x = np.random.default_rng(0).normal(size=(600, 4)).round(1)
    y = x[:, 0] * x[:, 1] > 0 if is_classifier else np.sin(x[:, 0]) * x[:, 2]
    model = boosted_trees(20_000, is_classifier).set_params(max_iter=20).fit(x, y)
    ours = Learned("boosting", is_classifier, trees_of(model, 20) | {"scale": np.ones(1), "shift": np.zeros(1)})
    assert ours(x) == pytest.approx(model.predict_proba(x)[:, 1] if is_classifier else model.predict(x), abs=1e-12)


@pytest.mark.parametrize("name", ["splines", "lasso", "boosting", "mlp"])
def test_a_flexible_learner_follows_a_bend_beside_an_embedding_in_any_unit(name):
    np.random.seed(0)
    x = np.random.normal(size=(1200, 9)) * np.r_[1, [0.3] * 8]
    y = 1e6 * (np.abs(x[:, 0]) + x[:, 1:].sum(1) + 7)
    found = learn(name, x[:900], y[:900], np.arange(900), embedded=8)
    assert np.std(found(x[900:]) - y[900:]) < 0.25e6 < np.std(learn("linear", x, y, np.arange(1200), 8)(x) - y) / 2


def test_the_lasso_finds_one_product_among_many_in_few_rows():
    np.random.seed(0)
    x = np.random.normal(size=(1200, 10))
    truth = 3 * x[:, 0] * x[:, 1]
    found = learn("lasso", x[:200], truth[:200] + np.random.normal(size=200), np.arange(200))
    assert np.std(found(x[200:]) - truth[200:]) < 0.5


def test_undersmoothing_restores_a_weak_slope_that_both_arms_share():
    draw = np.random.default_rng(0)
    x, arm = draw.normal(size=(1000, 100)) / 10, np.arange(1000) % 2
    signal = 1.5 * x[:, 0] + 1.5 * x[:, 1]
    y = signal + 5 * arm + draw.normal(size=1000)
    parts = [(x[arm == each], y[arm == each]) for each in (0, 1)]
    tuned = [learn("linear", *part, np.arange(500), 100) for part in parts]
    (kept, _), (restored, treated) = ([each(x) for each in fits] for fits in (tuned, undersmoothed(tuned, parts)))
    assert np.polyfit(signal, kept, 1)[0] < 0.5 and np.polyfit(signal, restored, 1)[0] == pytest.approx(1, abs=0.3)
    assert np.mean(treated - restored) == pytest.approx(5, abs=0.2)
