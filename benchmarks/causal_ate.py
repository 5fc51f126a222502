"""The intervals' coverage with a confounder in the text, estimates on real data, and the speed beside DoubleML.

python benchmarks/causal_ate.py coverage|estimates|speed CAUSAL [key=value…]

The folder has 401k.csv, lalonde-experiment.csv, lalonde-cps.csv and VADER's movieReviewSnippets_GroundTruth.txt.
The keys change the job whose coverage is measured.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import simulations
from local_runs import SEEDS, job_on, run
from seeds import spread
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from raykiln.checks.job import load_job
from raykiln.kinds.causal.ate.crossfit import cross_fit
from raykiln.kinds.causal.ate.folds import Rows
from raykiln.kinds.causal.ate.model import Method
from raykiln.kinds.causal.ate.study import preflight
from raykiln.kinds.causal.learners import boosted_trees, ridge

KIND, ROWS, SIMULATIONS, EFFECT = "causal.ate", 1000, 200, 2
PENSIONS = {"treatment": "e401", "outcome": "net_tfa"}
PENSIONS["covariates"] = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]
LALONDE = {"treatment": "treat", "outcome": "re78"}
LALONDE["covariates"] = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]


def coverage(folder: Path, *overrides: str) -> None:
    """The confounder c is the sentiment that the embedding shows. P(T) = 0.3 + 0.4c, and Y = 2T - c + noise."""
    from raykiln.kinds.causal.ate.encoders import Encoder, embeddings

    file, found = folder / "movieReviewSnippets_GroundTruth.txt", []
    texts = pd.read_csv(file, sep="\t", names=["id", "rating", "text"], quoting=3)
    for seed in SEEDS:
        draw, frame = np.random.default_rng(seed), texts.sample(ROWS, random_state=seed)
        data = {
            "files": frame.assign(t=frame["id"] % 2, y=frame["rating"]),
            "treatment": "t",
            "outcome": "y",
            "text": "text",
        }
        job = load_job(job_on(KIND, data), overrides).job
        sample = preflight(job, 1, None).data
        [vectors] = embeddings(sample.frame, sample.roles, {"text": Encoder(job.encoder, "text")}, staged=False)
        c, figures = Ridge().fit(vectors, frame["rating"] > 0).predict(vectors).clip(0, 1), []
        for number in range(SIMULATIONS):
            np.random.seed(number)
            treated = draw.random(ROWS) < 0.3 + 0.4 * c
            y = EFFECT * treated - c + draw.normal(size=ROWS)
            rows = Rows(np.zeros((ROWS, 1)), [vectors], treated, y, np.arange(ROWS))
            fitted = cross_fit(job.model_copy(update={"seed": number}), sample.roles, rows)
            effect = Method.of(job, rows).effect(rows, sample.roles, fitted.predictions)
            low, high = effect["interval"] or (np.nan, np.nan)
            figures.append(
                (low <= EFFECT <= high, effect["estimate"] or np.nan, y[treated].mean() - y[~treated].mean())
            )
        found.append(np.nanmean(figures, axis=0))
        print(f"seed {seed}:", found[-1], flush=True)
    for name, values in zip(("coverage", "mean estimate", "mean naive"), np.transpose(found), strict=True):
        print(name, spread(values, 3))


def estimates(folder: Path) -> None:
    cases = [("401k", PENSIONS, "aipw"), ("lalonde-experiment", LALONDE, "aipw")]
    for name, data, estimator in (*cases, ("lalonde-cps", LALONDE, "aipw"), ("lalonde-cps", LALONDE, "att")):
        job = job_on(KIND, {"files": str(folder / f"{name}.csv"), **data}, estimator=estimator)
        results = [run(job, seed=seed).result for seed in SEEDS]
        figures = [
            None if results[0][key] is None else spread((each[key] for each in results), 0)
            for key in ("estimate", "standard_error")
        ]
        baselines = {name: round(each["estimate"]) for name, each in results[0]["baselines"].items()}
        print(name, estimator, *figures, [each["supported_estimators"] for each in results], baselines, flush=True)


def speed(folder: Path) -> None:
    """From the file to the estimate, with 5 folds and 3 repeats. A whole run also writes its model and its report."""
    import doubleml

    def peer(named: dict, learner: str) -> None:
        frame = pd.read_csv(named["files"])
        data = doubleml.DoubleMLData(frame, named["outcome"], named["treatment"], named["covariates"])
        if learner == "linear":
            learners = [make_pipeline(StandardScaler(), each) for each in (ridge(), LogisticRegression())]
        else:
            learners = [
                boosted_trees(round(share * len(frame)), share > 0.5).set_params(validation_fraction=0.15)
                for share in (0.4, 0.8)
            ]
        doubleml.DoubleMLIRM(data, *learners, n_folds=5, n_rep=3).fit()

    def seconds(action, *arguments, **keys) -> float:
        began = time.perf_counter()
        action(*arguments, **keys)
        return time.perf_counter() - began

    def estimate_alone(job: dict) -> None:
        loaded = load_job(job).job
        frame, roles = preflight(loaded, 1, None).data
        rows = Rows.of(frame, roles, [])
        Method.of(loaded, rows).effect(rows, roles, cross_fit(loaded, roles, rows).predictions)

    def one_round(job: dict) -> tuple[float, float, float]:
        return seconds(peer, job["data"], job["learner"]), seconds(estimate_alone, job), seconds(run, job)

    warnings.simplefilter("ignore")
    large = simulations.course(100_000, 0).assign(region=lambda each: each["region"].factorize()[0])
    for frame, columns in ((pd.read_csv(folder / "401k.csv"), PENSIONS), (large, simulations.COURSE)):
        for learner in ("linear", "boosting"):
            job = job_on(KIND, {"files": frame, **columns}, learner=learner)
            rounds = [one_round(job | {"seed": seed}) for seed in (9, *SEEDS)]
            theirs, alone, whole = np.transpose(rounds[1:])  # The first round pays for the imports.
            ratios = f"the estimate {spread(alone / theirs)} of that, the whole run {spread(whole / theirs)}"
            print(f"{len(frame):,} rows, {learner}: DoubleML {spread(theirs)} s, {ratios}", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        {"coverage": coverage, "estimates": estimates, "speed": speed}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
