"""RCDB's regret beside unit weights, and a fit to real judgements beside choix.

python benchmarks/preference_scores.py crowd-comparisons.csv
"""

import sys

import choix
import numpy as np
import pandas as pd
from local_runs import SEEDS, by_arm, job_on, run
from seeds import spread

import raykiln

if __name__ == "__main__":
    attacks = {"targeted": {}, "early": {"attack": "early"}, "no flips, but told of 45": {"flips": 0}}
    for name, simulator in attacks.items():
        runs = [run(job_on("preferences", simulator=simulator, corruptions=45, seed=seed)) for seed in SEEDS]
        for arm, values in (regrets := by_arm(runs, "regret")).items():
            print(name, arm, spread(values, 0), flush=True)
        print(
            name,
            "ratio",
            spread(np.divide(regrets["this kind"], regrets["unweighted"]), 3),
            [each.result["tuned_beta"] for each in runs],
        )

    rows = pd.read_csv(sys.argv[1])
    runs = [run(job_on("preferences", {"files": rows}, corruptions=100, seed=seed)) for seed in SEEDS]
    for arm, values in by_arm(runs, "log_loss").items():
        print("log loss with corruptions=100,", arm, spread(values, 4))
    decided = rows.query("winner != 'tie'")
    model = raykiln.load_model(run(job_on("preferences", {"files": decided})))
    pairs = decided[["left", "right"]].map(model.names.index).to_numpy()
    wins = np.where(decided[["winner"]] == "left", pairs, pairs[:, ::-1])
    print(
        "largest gap to choix:",
        np.abs(choix.opt_pairwise(len(model.names), wins, alpha=0.5, tol=1e-10) - model.rewards).max(),
    )
