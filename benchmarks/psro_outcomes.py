"""What PSRO and Ex²PSRO reach on the shipped jobs, and where an iteration's time goes.

python benchmarks/psro_outcomes.py [STUDY...]
"""

import sys

from seeds import run_seeds, spread

import raykiln
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.kinds.psro.payoffs import Simulator
from raykiln.kinds.psro.regret import bound

PLAIN = {"exploration": None}
STUDIES = {
    "kuhn": ("kuhn", {}, 3),
    "stag-hunt": ("stag-hunt", {}, 5),
    "stag-hunt-plain": ("stag-hunt", PLAIN, 5),
    "bargaining": ("bargaining", {}, 3),
    "bargaining-plain": ("bargaining", PLAIN, 3),
    "harvest": ("harvest", {}, 3),
    "harvest-plain": ("harvest", PLAIN, 3),
}
ACTIVITIES = ("sampling", "learning", "payoffs")


def regrets_to_other_seeds(populations: list) -> list[float]:
    """Another bound for each run: its deviations are the members to which the other runs give over a tenth."""
    played = [
        [member for member, weight in zip(each.state.population(0), each.mixtures[0], strict=True) if weight > 0.1]
        for each in populations
    ]
    regrets = []
    for own, each in zip(played, populations, strict=True):
        others = [member for members in played if members is not own for member in members]
        found = bound(each.state, [others], Simulator(each.settings, IN_THIS_PROCESS), 10_000, (1,))
        regrets.append(max(0, (found.best - found.values).sum()))
    return regrets


def main() -> None:
    print("| Study | Welfare | NashConv | Longest run | Sampling, learning, payoffs |\n|---|---|---|---|---|")
    for study in sys.argv[1:] or STUDIES:
        job, changes, seeds = STUDIES[study]
        [runs] = run_seeds(f"psro/{job}.yaml", [changes], seeds)
        results, metrics = [run.result for run in runs], [run.metrics() for run in runs]
        seconds = {
            name: [sum(value for _, value in each[f"seconds/{name}"]) for each in metrics]
            for name in (*ACTIVITIES, "iteration")
        }
        cells = [
            spread(result["welfare"] for result in results),
            spread((result["nash_conv"] for result in results), digits=3),
            f"{max(seconds['iteration']):.0f} s",
            ", ".join(f"{sum(seconds[name]) / sum(seconds['iteration']):.0%}" for name in ACTIVITIES),
        ]
        print(f"| {study} | {' | '.join(cells)} |")
        print(f"Random play's welfare: {spread(each['welfare'][0][1] for each in metrics)}")
        if results[0]["nash_conv_is"] != "exact":
            print(f"NashConv by other seeds: {spread(regrets_to_other_seeds(list(map(raykiln.load_model, runs))))}")
        print([(result["welfare_is"], result.get("nash_conv_standard_error")) for result in results], flush=True)


if __name__ == "__main__":
    main()
