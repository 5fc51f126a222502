"""What PSRO and Ex²PSRO reach on the shipped jobs, and where an iteration's time goes.

python benchmarks/psro_outcomes.py [STUDY...]. It leaves the embedded services up.
"""

import sys

from seeds import run_seeds, spread

BOTH = {"PSRO": ["exploration=null"], "Ex²PSRO": []}
STUDIES = {
    "kuhn": ("kuhn", [], {"PSRO": []}, 3),
    "stag-hunt": ("stag-hunt", [], BOTH, 5),
    "bargaining": ("bargaining", [], BOTH, 3),
    "harvest-sparse": ("harvest", ["game.params.map=sparse"], BOTH, 3),
    "harvest-dense": ("harvest", ["game.params.map=dense"], BOTH, 3),
}
ACTIVITIES = ("sampling", "learning", "payoffs")


def main() -> None:
    print(
        "| Game | Method | Welfare | NashConv | NashConv is | Sampling, learning, payoffs |\n|---|---|---|---|---|---|"
    )
    for study in sys.argv[1:] or STUDIES:
        job, overrides, methods, seeds = STUDIES[study]
        groups = run_seeds(f"psro/{job}.yaml", [[*overrides, *each] for each in methods.values()], seeds)
        for method, runs in zip(methods, groups, strict=True):
            results, metrics = [run.result or {} for run in runs], [run.metrics() for run in runs]
            seconds = {
                name: sum(value for each in metrics for _, value in each[f"seconds/{name}"])
                for name in (*ACTIVITIES, "iteration")
            }
            cells = [
                spread(result["welfare"] for result in results),
                spread((result["nash_conv"] for result in results), digits=3),
                results[0]["nash_conv_is"],
                ", ".join(f"{seconds[name] / seconds['iteration']:.0%}" for name in ACTIVITIES),
            ]
            print(f"| {study} | {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
