"""Each arm's log-likelihood per held-out event.

python benchmarks/event_scores.py EVENTS, where the folder has earthquake-{train,dev,test}.csv and SanJac_catalog.csv
"""

import sys
from pathlib import Path

from local_runs import SEEDS, by_arm, job_on, run
from seeds import spread

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    quakes = {
        key: str(folder / f"earthquake-{name}.csv") for key, name in (("train",) * 2, ("val", "dev"), ("test",) * 2)
    }
    cases = {
        "earthquakes": job_on("events", quakes),
        "earthquakes, trained apart": job_on("events", quakes, residual={"training": "apart"}),
        "San Jacinto": job_on("events", {"train": str(folder / "SanJac_catalog.csv")}),
        "alerts": job_on("events", {"train": "example:alerts.csv", "sequence": "machine", "type": "alert"}),
    }
    for name, job in cases.items():
        runs = [run(job, seed=seed) for seed in SEEDS]
        for arm, values in by_arm(runs, f"{'test' if 'test' in job['data'] else 'val'}_log_likelihood").items():
            print(name, arm, spread(values, 5), flush=True)
        print(name, "serves", [each.result["served"] for each in runs])
