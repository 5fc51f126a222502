"""A `robot.imitate` run: grow the ranges, collect, imitate with each arm, and score."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.robot.imitate.cloning import clone
from raykiln.kinds.robot.imitate.episodes import Collector, Demonstration, Episode, Purpose, draw, play, successes
from raykiln.kinds.robot.imitate.frames import Observation, View
from raykiln.kinds.robot.imitate.model import Imitator
from raykiln.kinds.robot.imitate.ranges import Ranges, edges_of, moved, pinned, training_episode
from raykiln.kinds.robot.imitate.report import EVALUATION_FILE, OWN
from raykiln.kinds.robot.imitate.scene import Scene
from raykiln.kinds.robot.imitate.scoring import episodes_under, scores
from raykiln.kinds.robot.imitate.settings import NOMINAL, ImitateJob, as_range

DEMONSTRATIONS_FILE = "demonstrations.parquet"
_BASELINES = {"plain": ("nominal", False), "randomized": ("fixed", False), "adapted": ("nominal", True)}
"""The data that each learns from, and whether it sees that adapted."""


@dataclass
class Data:
    demonstrations: list[Demonstration] = field(default_factory=list)
    tries: int = 0
    ranges: list[Ranges] = field(default_factory=list)
    """Of each round."""

    def add(
        self, collector: Collector, name: str, count: int, ranges: Ranges, episode_of: Callable[..., Episode]
    ) -> float:
        """Collect `count` more, and give the share of the tries that succeeded."""
        kept, tried = collector.collect(name, count, lambda index: episode_of(self.tries + index))
        self.demonstrations += kept
        self.tries += tried
        self.ranges.append(ranges)
        return len(kept) / tried

    def widest(self) -> dict[str, tuple[float, float]]:
        ends = {name: [end for each in self.ranges for end in each[name]] for name in self.ranges[0]}
        return {name: (min(each), max(each)) for name, each in ends.items()}


def _uniform(job: ImitateJob, collector: Collector, name: str, ranges: Ranges) -> Data:
    episode_of = functools.partial(draw, ranges, job.seed, Purpose.DEMONSTRATION)
    (data := Data()).add(collector, name, job.demonstrations.count, ranges, episode_of)
    return data


def _grown(job: ImitateJob, collector: Collector, view: View, journal: sdk.Journal) -> Data:
    """The rounds collect half of the demonstrations as the ranges grow, and the last ranges give the rest."""
    scene, adr, data = collector.scene, job.adr, Data()
    edges = edges_of(job.limits, scene.nominal)
    ranges = {name: as_range(scene.nominal[name]) for name in job.limits}
    for number in range(adr.rounds + 1):
        is_last, total = number == adr.rounds, job.demonstrations.count
        count = total - len(data.demonstrations) if is_last else total // (2 * adr.rounds)
        episode_of = functools.partial(training_episode, ranges, edges, job.seed, Purpose.DEMONSTRATION)
        metrics = {"expert/yield": data.add(collector, f"round {number}", count, ranges, episode_of)}
        for name, (low, high) in ranges.items():
            metrics |= {f"range/{name}/low": low, f"range/{name}/high": high}
        if data.demonstrations and not is_last:
            train = functools.partial(clone, view, train=job.train)
            [(policy, metrics["train/loss"])] = sdk.map(train, [data.demonstrations], name=f"train {number}")
            trials = [
                [draw(pinned(ranges, edge), job.seed, Purpose.EDGE, number, index, each) for each in range(adr.trials)]
                for index, edge in enumerate(edges)
            ]
            won = successes(f"edges {number}", functools.partial(play, scene, policy.act), trials)
            shares = [each / adr.trials for each in won]
            ranges = moved(ranges, dict(zip(edges, shares, strict=True)), job.limits, scene.nominal, adr)
            metrics["edges/success"] = float(np.mean(shares))
        journal.log(number, metrics)
    return data


def _factor_costs(job: ImitateJob, players: Mapping[str, Callable[[Episode], bool]], scored: Any) -> list[Any]:
    """Each factor alone at each of its limits, the costliest first: for the policy, and on a tie for `plain`."""
    groups = [episodes_under({name: end}, job.episodes, job.seed) for name, ends in job.limits.items() for end in ends]
    rows: list[dict[str, Any]] = [{"factor": name, "success": {}, "cost": {}} for name in job.limits]
    for arm in (each for each in (OWN, "plain", "expert") if each in players):
        shares = np.reshape(successes(f"limits {arm}", players[arm], groups), (-1, 2)) / job.episodes
        for row, ends in zip(rows, shares.tolist(), strict=True):
            row["success"][arm], row["cost"][arm] = ends, round(scored[arm]["success"][NOMINAL] - min(ends), 12)
    return sorted(rows, key=lambda row: (-max(0, row["cost"][OWN]), -row["cost"].get("plain", 0)))


def as_table(demonstrations: Sequence[Demonstration], scene: Scene) -> pd.DataFrame:
    steps = scene.settings.steps
    episode, step = np.divmod(np.arange(len(demonstrations) * steps), steps)
    columns = {"episode": episode, "step": step, "time": step * scene.period}
    for part, names in (
        ("observations", Observation._fields),
        ("actions", [f"action_{name}" for name in scene.actions]),
        ("executed", [f"executed_{name}" for name in scene.actions]),
    ):
        columns |= zip(names, np.concatenate([getattr(each, part) for each in demonstrations]).T, strict=True)
    columns["seed"] = np.repeat([each.episode.seed for each in demonstrations], steps)
    for name in demonstrations[0].episode.factors:
        columns[f"factor_{name}"] = np.repeat([each.episode.factors[name] for each in demonstrations], steps)
    return pd.DataFrame(columns)


@sdk.on_workers
def run(attempt: sdk.Attempt[ImitateJob], journal: sdk.Journal) -> dict[str, Any]:
    job, collector = attempt.job, attempt.data
    scene, views = collector.scene, {False: collector.scene.raw, True: collector.scene.adapted}
    recipes = _BASELINES | {"fixed": ("fixed", job.adapt)}
    arms = {OWN: ("grown" if job.adr.rounds else "fixed", job.adapt)} | {name: recipes[name] for name in job.baselines}

    fixed = {"nominal": {name: as_range(scene.nominal[name]) for name in job.limits}, "fixed": job.limits}
    data = {
        name: _uniform(job, collector, name, fixed[name])
        if name in fixed
        else _grown(job, collector, views[job.adapt], journal)
        for name in dict.fromkeys(source for source, _ in arms.values())
    }
    if not (own := data[arms[OWN][0]]).demonstrations:
        problem = f"The expert succeeded in none of {own.tries:,} episodes."
        raise sdk.TrainingError(f"{problem} Improve it, or narrow the factors' limits.")
    sdk.save_table(attempt.folder.artifacts, DEMONSTRATIONS_FILE, as_table(own.demonstrations, scene))

    # Arms with one recipe, as `fixed` and the run's own without rounds, share one policy.
    distinct = [each for each in dict.fromkeys(arms.values()) if data[each[0]].demonstrations]
    lessons = [(views[adapted], data[source].demonstrations) for source, adapted in distinct]
    train = job.train
    trained = dict(zip(distinct, sdk.map(lambda each: clone(*each, train), lessons, name="train"), strict=True))
    policy, loss = trained[arms[OWN]]
    journal.log(job.adr.rounds, {"train/loss": loss})
    Imitator.of(policy, scene, job).save(sdk.model_folder(attempt.folder))

    players: dict[str, Callable[[Episode], bool]] = {
        arm: functools.partial(play, scene, trained[each][0].act) for arm, each in arms.items() if each in trained
    }
    players["expert"] = collector.succeeds
    scored = {arm: scores(arm, each, job.limits, job.shifts, job.episodes, job.seed) for arm, each in players.items()}
    evaluation = {
        "episodes": job.episodes,
        "shifts": job.shifts,
        "nominal": scene.nominal,
        "limits": job.limits,
        "ranges": own.ranges,
        "wanted": job.demonstrations.count,
        "data": {
            arm: {"kept": len(data[each].demonstrations), "tries": data[each].tries} for arm, (each, _) in arms.items()
        },
        "expert": scored["expert"],
        "factors": _factor_costs(job, players, scored),
    }
    attempt.folder.artifacts.write_json(EVALUATION_FILE, evaluation)
    return scored[OWN] | {
        "expert_yield": len(own.demonstrations) / own.tries,
        "ranges": {name: list(each) for name, each in own.widest().items()},
        "baselines": {arm: scored[arm] for arm in arms if arm != OWN and arm in scored},
    }
