"""MultiPDENet beside three classical solvers, with the defaults. Each seed has its own trajectories.

python benchmarks/pde_scores.py RUNS PDE [EQUATION…]

The folder RUNS takes the runs, and PDE has KdV.mat and burgers_shock.mat.
"""

import sys
from pathlib import Path

from local_runs import SEEDS, by_arm
from seeds import spread

import raykiln
from raykiln.kinds.pde.equations import PRESETS

PUBLISHED = {"burgers": "burgers_shock.mat", "kdv": "KdV.mat"}

if __name__ == "__main__":
    storage, published, *names = sys.argv[1:]
    for name in names or PRESETS:
        data = {"test": str(Path(published, PUBLISHED[name]))} if name in PUBLISHED else {}
        job = {"kind": "pde.multipdenet", "equation": {"name": name}, "data": data, "resources": {"cpus_per_worker": 1}}
        changes = ({"name": f"{name}-{seed}", "seed": seed, "data.seed": seed} for seed in SEEDS)
        runs = [raykiln.run(job, each, local=True, storage=storage, notify=lambda text: None) for each in changes]
        for metric in ("val_rel_l2", "val_blow_ups", "val_correlation_time", *["test_rel_l2"] * bool(data)):
            for arm, values in by_arm(runs, metric).items():
                print(name, metric, arm, spread(values, 4))
        errors = by_arm(runs, "val_rel_l2")
        ratios = (own / coarse for own, coarse in zip(errors["this kind"], errors["coarse"], strict=True))
        print(name, "share of coarse's error", spread(ratios), flush=True)
