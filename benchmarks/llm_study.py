"""Run the sweeps of jobs/llm/study, repeat each one's best on three seeds, and print the table.

python benchmarks/llm_study.py 'TEXT/*.txt' PLOT.png [ARM...]. Runs that have succeeded in RAYKILN_HOME are used again.
"""

import hashlib
import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import raykiln

FOLDER = Path(__file__).parents[1] / "jobs/llm/study"
BASELINE, HARDER_BASELINE = "adamw-double", "adamw-long-warmup-double"
SEEDS, TIMING_ROUNDS = 3, 3


def done(name: str) -> raykiln.Run | None:
    return next((run for run in raykiln.list_runs() if run.name == name and run.status == "succeeded"), None)


def tuned(arm: str, files: str) -> list[raykiln.Run]:
    """The best rate's run on each seed. The grid grows until the best is not at its edge."""
    job, data = FOLDER / f"{arm}.yaml", {"data.files": files}
    label = f"{arm}-{hashlib.sha256(job.read_bytes() + files.encode()).hexdigest()[:6]}"

    def single(rate: float, seed: int = 0) -> raykiln.Run:
        name = f"{label}-{rate:g}-seed-{seed}"
        changes = {**data, "tune": None, "optimizer.lr": rate, "seed": seed, "name": name}
        return done(name) or raykiln.submit(job, changes).wait()

    def loss(rate: float) -> float:
        return runs[rate].result["val_loss"] if runs[rate].result else math.inf  # It diverged.

    sweep = done(label) or raykiln.tune(job, {**data, "name": label, "tune.concurrency": 1})
    runs = {trial.settings["optimizer.lr"]: run for trial, run in sweep.trials()}
    while (best := min(runs, key=loss)) in (min(runs), max(runs)):
        rate = best * 2 if best == max(runs) else best / 2
        runs[rate] = single(rate)
    print(arm, {f"{rate:g}": round(loss(rate), 4) for rate in sorted(runs)}, flush=True)
    return [runs[best], *(single(best, seed).raise_if_failed() for seed in range(1, SEEDS))]


def curve(runs: list[raykiln.Run]) -> np.ndarray:
    """Steps and validation losses, averaged over the seeds."""
    return np.mean([run.metrics()["val/loss"] for run in runs], axis=0).T


def steps_to(loss: float, runs: list[raykiln.Run]) -> float:
    steps, losses = curve(runs)
    return float(np.interp(-loss, -np.minimum.accumulate(losses), steps))


def optimiser(runs: list[raykiln.Run]) -> dict:
    return {"name": "adamw", **runs[0].folder.job_document().values["optimizer"]}


def paces(names: set[str], files: str) -> dict[str, float]:
    """Each optimiser's tokens a second. The study's own runs shared the machine, so these run alone, in turns."""
    found = {name: [] for name in sorted(names)}
    for name in list(found) * TIMING_ROUNDS:
        changes = {
            "data.files": files,
            "tune": None,
            "name": f"pace-{name}",
            "optimizer.name": name,
            "train.steps": 200,
        }
        run = raykiln.submit(FOLDER / "adamw.yaml", changes).wait().raise_if_failed()
        found[name].append(statistics.median(pace for _, pace in run.metrics()["perf/tokens_per_second"]))
    print("tokens a second", {name: [round(pace) for pace in each] for name, each in found.items()}, flush=True)
    return {name: statistics.median(each) for name, each in found.items()}


def speed_up(runs: list[raykiln.Run], baseline: list[raykiln.Run]) -> float:
    """As in the paper: the steps that the double-length baseline needs for the best loss that both reach, over ours.

    An arm that ends above the baseline meets it midway through another schedule. So the figure of the baseline's own
    recipe at half its length, and not 1, is what no gain looks like.
    """
    target = max(curve(runs)[1, -1], curve(baseline)[1, -1])
    return steps_to(target, baseline) / steps_to(target, runs)


def print_table(arms: dict[str, list[raykiln.Run]], pace: dict[str, float]) -> None:
    print("| Arm | Steps | Base rate | Validation loss | Speed-up in steps | In seconds | In steps, harder baseline |")
    print("|---" * 7 + "|")
    for arm, runs in arms.items():
        losses, rate = [run.result["val_loss"] for run in runs], optimiser(runs)["lr"]
        gain, harder = speed_up(runs, arms[BASELINE]), speed_up(runs, arms[HARDER_BASELINE])
        spread = f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"
        timed = gain * pace[optimiser(runs)["name"]] / pace[optimiser(arms[BASELINE])["name"]]
        print(f"| `{arm}` | {runs[0].step:,} | {rate:g} | {spread} | {gain:.2f} | {timed:.2f} | {harder:.2f} |")


def draw(arms: dict[str, list[raykiln.Run]], path: str) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes, finals = figure.subplots(), {arm: curve(runs)[1, -1] for arm, runs in arms.items()}
    for arm in sorted(arms, key=finals.get, reverse=True):
        style = {"linestyle": "--" if arm.startswith("muon") else ":" if "mini" in arm else "-"}
        style |= {"color": "black"} if arm == BASELINE else {}
        axes.plot(
            *curve(arms[arm]), marker="o", markevery=[-1], markersize=4, label=f"{arm}  {finals[arm]:.3f}", **style
        )
    low, high = min(finals.values()), max(finals.values())
    axes.set(xlabel="step", ylabel=f"validation loss, mean of {SEEDS} seeds", ylim=(low - 0.03, high + 0.35))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main(files: str, plot: str, *chosen: str) -> None:
    names = list(
        dict.fromkeys([BASELINE, HARDER_BASELINE, *(chosen or sorted(path.stem for path in FOLDER.glob("*.yaml")))])
    )
    raykiln.up(cpus=2)
    try:
        with ThreadPoolExecutor(2) as pool:
            arms = dict(zip(names, pool.map(lambda arm: tuned(arm, files), names), strict=True))
        pace = paces({optimiser(runs)["name"] for runs in arms.values()}, files)
    finally:
        raykiln.down()
    print_table(arms, pace)
    draw(arms, plot)


if __name__ == "__main__":
    main(*sys.argv[1:])
