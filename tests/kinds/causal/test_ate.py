from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import simulations
import torch
import transformers
from PIL import Image
from simulations import COURSE

import raykiln
from raykiln.checks.job import load_job
from raykiln.kinds.causal.ate.conformance import write_tiny_encoder
from raykiln.kinds.causal.ate.crossfit import cross_fit
from raykiln.kinds.causal.ate.encoders import Encoder
from raykiln.kinds.causal.ate.folds import Fold, Rows
from raykiln.kinds.causal.ate.study import preflight
from support.table_runs import job_on, refusal, run_on, with_cell

KIND = "causal.ate"
QUICK = {"learner": "linear", "repeats": 1}


def hidden_cause(rows):
    """The effect is 2, and the plain difference about 5."""
    draw = np.random.default_rng(0)
    cause = draw.random(rows) < 0.5
    treated = draw.random(rows) < 0.2 + 0.6 * cause
    return cause, pd.DataFrame(
        {"t": np.where(treated, "Yes", "no"), "y": 2 * treated + 5 * cause + draw.normal(0, 0.5, rows)}
    )


def test_no_row_is_predicted_by_a_model_that_saw_its_group_and_a_turned_embedding_changes_nothing(tmp_path):
    frame = simulations.course(300, 0).assign(home=np.arange(300) // 3)
    job = load_job(job_on(tmp_path, KIND, {"files": frame, "group": "home", **COURSE}, **QUICK)).job
    roles, draw = (sample := preflight(job, 1, None).data).roles, np.random.default_rng(0)
    rows = Rows.of(sample.frame, roles, [vectors := draw.normal(size=(300, 8)) * np.arange(1, 9)])
    [first] = cross_fit(job, roles, rows).predictions

    own = rows.groups == 7
    [changed] = cross_fit(job, roles, replace(rows, y=rows.y + 1e5 * own)).predictions
    moved = np.any([changed[name] != first[name] for name in first], axis=0)
    assert (moved == (rows.folds(job, 0) != rows.folds(job, 0)[own][0])).all()

    [turned] = cross_fit(
        job, roles, replace(rows, vectors=[vectors @ np.linalg.qr(draw.normal(size=(8, 8)))[0]])
    ).predictions
    assert turned["outcome_treated"] == pytest.approx(first["outcome_treated"], rel=1e-8)
    assert turned["propensity"] == pytest.approx(first["propensity"], abs=1e-3)


def test_a_fold_scales_and_fills_by_its_own_rows_alone(tmp_path):
    frame = with_cell(simulations.course(100, 0), 3, "age", None)
    study = preflight(load_job(job_on(tmp_path, KIND, {"files": frame, **COURSE})).job, 1, None).data
    x, ages = study.roles.x(study.frame)[:40], frame["age"][:40].astype(float)
    found = Fold.begin(study.roles, x, []).x(x, [])
    assert found[:, 0] == pytest.approx(((ages - ages.mean()) / ages.std(ddof=0)).fillna(0).to_numpy())


def test_copies_of_a_row_do_not_narrow_the_interval_if_they_are_a_group(tmp_path):
    frame = simulations.course(400, 0).reset_index()
    once = run_on(tmp_path, KIND, {"files": frame, **COURSE}, **QUICK).result
    copied = run_on(tmp_path, KIND, {"files": pd.concat([frame] * 4), "group": "index", **COURSE}, **QUICK).result
    assert copied["standard_error"] == pytest.approx(once["standard_error"], rel=0.15)


def test_each_prediction_takes_the_learner_with_the_least_loss(tmp_path):
    draw = np.random.default_rng(0)
    x = draw.uniform(-2, 2, 1000)
    treated = draw.random(1000) < 0.2 + 0.15 * x**2
    frame = pd.DataFrame({"x": x, "t": treated, "y": treated + 3 * x**2 + draw.normal(size=1000)})
    run = run_on(
        tmp_path,
        KIND,
        {"files": frame, "treatment": "t", "outcome": "y", "covariates": "x"},
        learner=["linear", "splines"],
    )
    assert set(run.result["learners"].values()) == {"splines"}
    assert (
        run.result["interval"][0] < 1 < run.result["interval"][1] < run.result["baselines"]["regression"]["interval"][0]
    )
    effects = raykiln.predict(run, pd.DataFrame({"x": [0.0, 1.0]}))
    assert effects["prediction"].tolist() == pytest.approx([1, 1], abs=0.5)
    assert effects["propensity"].tolist() == pytest.approx([0.2, 0.35], abs=0.1)


def test_poor_overlap_gives_the_plot_and_no_estimate_and_names_the_att(tmp_path, test_data):
    data = {"files": str(test_data / "causal/lalonde-cps.csv"), "treatment": "treat", "outcome": "re78"}
    data["covariates"] = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    run = run_on(tmp_path, KIND, data, **QUICK)
    assert [run.result[name] for name in ("estimate", "standard_error", "interval")] == [None] * 3
    assert "estimator=att" in run.warnings()[0] and "Overlap" in run.report.read_text()
    low, high = run_on(tmp_path, KIND, data, estimator="att", **QUICK).result["interval"]
    assert -500 < low < 1794 < high


def test_a_treatment_that_a_rule_decides_supports_no_estimator(tmp_path):
    frame = simulations.course(800, 0).eval("course = age < 35")
    run = run_on(tmp_path, KIND, {"files": frame, **COURSE}, learner=["linear", "boosting"], repeats=1, estimator="plr")
    assert (run.result["estimate"], run.result["supported_estimators"]) == (None, [])


def test_a_hole_in_a_small_table_is_no_overlap_and_a_rare_random_treatment_is(tmp_path):
    draw = np.random.default_rng(0)
    age = draw.uniform(20, 80, 4000)
    frame, data = (
        pd.DataFrame({"age": age, "y": draw.normal(size=4000)}),
        {"treatment": "t", "outcome": "y", "covariates": "age"},
    )
    holed = frame.assign(t=(draw.random(4000) < 0.5) & (age < 62)).head(300)
    assert run_on(tmp_path, KIND, {"files": holed, **data}, **QUICK).result["supported_estimators"] == ["att", "plr"]
    low, high = run_on(tmp_path, KIND, {"files": frame.assign(t=draw.random(4000) < 0.008), **data}, **QUICK).result[
        "interval"
    ]
    assert low < 0 < high


def test_small_categories_with_one_arm_are_no_overlap_and_get_no_prediction(tmp_path):
    draw = np.random.default_rng(0)
    site = draw.integers(30, size=600)
    frame = pd.DataFrame({"site": site, "t": (site < 8) | (draw.random(600) < 0.3), "y": draw.normal(size=600)})
    data = {"files": frame, "treatment": "t", "outcome": "y", "covariates": "site", "categorical": "site"}
    run = run_on(tmp_path, KIND, data, **QUICK)
    assert run.result["supported_estimators"] == ["plr"]
    assert raykiln.predict(run, pd.DataFrame({"site": [3, 20]}))["prediction"].isna().tolist() == [True, False]


def test_a_confounder_with_hundreds_of_categories_is_removed(tmp_path):
    draw = np.random.default_rng(0)
    quality = draw.normal(size=150)[hospital := draw.integers(150, size=3000)]
    treated = draw.random(3000) < 0.5 + 0.25 * np.tanh(quality)
    frame = pd.DataFrame({"hospital": hospital, "t": treated, "y": treated + 2 * quality + draw.normal(size=3000)})
    data = {"files": frame, "treatment": "t", "outcome": "y", "covariates": "hospital", "categorical": "hospital"}
    assert run_on(tmp_path, KIND, data, **QUICK).result["estimate"] == pytest.approx(1, abs=0.15)


def test_a_confounder_in_text_is_removed_and_embedded_once(tmp_path):
    cause, frame = hidden_cause(400)
    frame["note"] = [f"{'very ill' if each else 'well'} {'today ' * (number % 3)}" for number, each in enumerate(cause)]
    encoder = write_tiny_encoder(tmp_path / "encoder", ["very", "ill", "well", "today"])
    data = {"files": with_cell(frame, 3, "note", None), "treatment": "t", "outcome": "y", "text": "note"}
    first, second = (run_on(tmp_path, KIND, data, encoder=encoder, seed=seed, **QUICK) for seed in (0, 1))
    assert first.result["estimate"] == pytest.approx(2, abs=0.2) and first.result["baselines"]["naive"]["estimate"] > 4
    assert [
        "Computing the stage" in "".join(each.read_text() for each in run.dir.glob("logs/*")) for run in (first, second)
    ] == [True, False]
    (tmp_path / "encoder").rename(tmp_path / "gone")
    found = raykiln.predict(first, pd.DataFrame({"note": ["very ill", "well"]}))
    assert found["propensity"].tolist() == pytest.approx([0.8, 0.2], abs=0.12)


def test_the_end_of_a_long_text_counts(tmp_path):
    encoder = Encoder(write_tiny_encoder(tmp_path, ["a", "b", "c"]), "text")
    one, other, short = encoder(["a " * 900 + "b", "a " * 900 + "c", "b"])
    assert np.abs(one - other).max() > 1e-4
    assert short == pytest.approx(encoder(["b"])[0], abs=1e-6)


def test_a_confounder_in_images_is_removed_and_the_images_are_the_jobs_files(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(
        encoder := tmp_path / "encoder"
    )
    (encoder / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 8}')
    cause, frame = hidden_cause(200)
    (tmp_path / "scans").mkdir()
    for number, each in enumerate(cause):  # With 16 bits, which Pillow's own conversion would turn all white.
        Image.fromarray(np.full((10, 12), 10_000 + 40_000 * each + 10 * number, np.uint16)).save(
            tmp_path / f"scans/{number}.png"
        )
    frame["scan"] = [f"scans/{number}.png" for number in range(200)]
    data = {"files": frame, "treatment": "t", "outcome": "y", "images": "scan"}
    job = job_on(tmp_path, KIND, data, encoder=str(encoder), **QUICK)
    assert tmp_path / "scans/7.png" in load_job(job).job.local_files()[job["data"]["files"]]
    assert raykiln.run(job, local=True).result["estimate"] == pytest.approx(2, abs=0.3)
    assert "files.csv:7 has 'lost.png'" in refusal(
        tmp_path, KIND, data | {"files": with_cell(frame, 5, "scan", "lost.png")}, encoder=str(encoder)
    )


FRAME = simulations.course(200, 0)


@pytest.mark.parametrize(
    ("frame", "changes", "words"),
    [
        (with_cell(FRAME, 4, "course", None), {}, "files.csv:6 has an empty cell in column 'course'"),
        (with_cell(FRAME, 4, "income", None), {}, "files.csv:6 has an empty cell in column 'income'"),
        (with_cell(FRAME, 4, "course", 2), {}, "files.csv:6 has '2'"),
        (FRAME.assign(course=FRAME["course"] + 1), {}, "Set data.treated"),
        (FRAME.assign(course=1), {}, "in every row"),
        (FRAME.assign(income=1), {}, "in every row"),
        (FRAME.head(15), {}, "Add more"),
        (FRAME.drop(columns="age"), {}, "no column 'age'"),
        (FRAME.assign(region=[f"note {each}" for each in range(200)]), {}, "move it to data.text"),
        (
            FRAME.assign(region=[f"note {each}" if each % 2 else "none" for each in range(200)]),
            {},
            "in 50% of the rows",
        ),
        (FRAME.assign(age=FRAME["age"].astype(str) + " years"), {}, "Write them as plain numbers"),
        (FRAME.assign(income=["died", "lived"] * 100), {}, "Set data.outcome_value"),
        (with_cell(FRAME.assign(income=["Yes", "No"] * 100), 4, "income", None), {}, "files.csv:6 has an empty cell"),
        (FRAME, {"covariates": None}, "data.covariates: is required"),
        (FRAME, {"covariates": ["age", "income"]}, "as data.outcome does"),
    ],
)
def test_a_study_that_cannot_be_answered_is_refused(tmp_path, frame, changes, words):
    assert words in refusal(tmp_path, KIND, {"files": frame, **COURSE, **changes})


def test_the_treated_value_sets_the_sign_and_a_trial_needs_no_covariates(tmp_path):
    data = {**COURSE, "files": FRAME.assign(course=np.where(FRAME["course"], "B", "A")), "covariates": []}
    one, other = (run_on(tmp_path, KIND, data | {"treated": each}, **QUICK).result for each in "BA")
    difference = FRAME.groupby("course")["income"].mean().diff()[1]
    assert [one["estimate"], other["estimate"]] == pytest.approx([difference, -difference], rel=0.02)


@pytest.mark.parametrize("metric", [None, "estimate", "standard_error"])
def test_a_sweep_may_rank_by_a_loss_and_by_nothing_else(tmp_path, metric):
    tune = {"space": {"learner": "grid(linear, boosting)"}}
    assert "interval false" in refusal(tmp_path, KIND, {"files": FRAME, **COURSE}, tune=tune | {"metric": metric})
    raykiln.check(job_on(tmp_path, KIND, {"files": FRAME, **COURSE}, tune=tune | {"metric": "outcome_loss"}))
