"""The settings of a `robust-rl` job."""

import itertools
import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raykiln.engines.rl.settings import Fraction, RlJob, Weight, Widths
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.envs.settings import EnvSettings
from raykiln.kinds.robust_rl.ranges import Ranges, default_grid
from raykiln.spec.job import Checkpointing
from raykiln.spec.values import Auto, Count, Duration, FilePath, Label, Positive, Settings

SetName = Literal["contamination", "tv", "chi2", "kl", "wasserstein", "double-sampling", "parameters"]

LARGEST_RADIUS = {"contamination": 1, "tv": 1, "chi2": 1e30, "kl": 1e30, "wasserstein": 1e30, "double-sampling": 0.5}
USUAL_SAMPLES, MOST_SAMPLES = 10**6, 10**15
MOST_REPLAYED_STEPS = 100_000
"""Of an episode. A checkpoint holds their actions."""
_MOST_GRID_POINTS, _MOST_SCORED_STEPS = 1000, 10**10
_PPO_KEYS = ("steps", "batch", "minibatch", "epochs", "lr", "hidden", "entropy", "clip", "gae_lambda", "envs")


def _whole_if_it_is(value: float) -> float:
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


Number = Annotated[float, AfterValidator(_whole_if_it_is)]


class Uncertainty(Settings):
    """How far the real dynamics may be from the model's."""

    set: SetName = "tv"
    """A distance between next states' distributions, where tv is half of L1; or a simulator's own parameters."""
    radius: Weight = 0.1
    """At most 1 for contamination and tv, and 0.5 for double-sampling. 0 trusts the model."""
    cost: list[list[Weight]] | FilePath | None = None
    """wasserstein: the cost of moving between states, as a table or a .json or .npy file. Default: |i - j|."""
    ranges: Annotated[dict[Label, tuple[Number, Number]], Field(max_length=100)] = Field(default_factory=dict)
    """parameters: the least and the greatest value of each, by the names that evaluation.perturb takes."""
    tail: Annotated[float, Field(gt=0, le=1)] = 0.1
    """parameters: the share of recent episodes that nature returns to, from the worst on. 1 draws evenly."""

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if self.set == "parameters":
            self.refuse_if_set("uncertainty", "radius", because="the set parameters has ranges, and no radius")
            if not self.ranges:
                raise InputError.at("uncertainty.ranges", "the set parameters needs some, as {mass: [0.5, 2]}.")
        else:
            self.refuse_if_set("uncertainty", "ranges", "tail", because="only uncertainty.set=parameters uses it")
        for name, (low, high) in self.ranges.items():
            if low >= high:
                advice = "Give the least value, and then a greater one."
                raise InputError.at(f"uncertainty.ranges.{name}", f"[{low:g}, {high:g}] is no range. {advice}")
        if self.radius > (most := LARGEST_RADIUS.get(self.set, math.inf)):
            raise InputError.at(
                "uncertainty.radius", f"{self.radius:g} is out of {self.set}'s range. Give 0 to {most:g}."
            )
        if self.set != "wasserstein":
            self.refuse_if_set("uncertainty", "cost", because="only wasserstein has a cost")
        return self


class Learner(Settings):
    """How the policy is found."""

    name: Literal["model-based", "exact", "ppo"] = "model-based"
    """model-based solves a model made of samples, exact solves the true one, and ppo learns a network."""
    robust: bool = True
    """false trusts the model. The policy is still scored on the whole set."""
    samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] | Auto = USUAL_SAMPLES
    """model-based: next states drawn for each state and action. auto draws as many as epsilon takes."""
    steps: Annotated[int, Field(ge=1, le=10**11)] = 100_000
    """ppo: environment steps in all."""
    batch: Annotated[int, Field(ge=1, le=10**7)] = 2000
    """ppo: steps sampled for each iteration."""
    minibatch: Count = 500
    """ppo: steps in one gradient step."""
    epochs: Annotated[int, Field(ge=1, le=1000)] = 4
    """ppo: passes over each batch."""
    lr: Positive = 3e-3
    """ppo: Adam's first learning rate. It falls to a tenth."""
    hidden: Widths = [64, 64]  # noqa: RUF012
    """ppo: the widths of the hidden layers."""
    entropy: Weight | Auto = "auto"
    """ppo: the entropy bonus. auto falls from 0.2 to 0.01 on a finite model, and is 0 elsewhere."""
    clip: Positive = 0.2
    """ppo: the bound on the probability ratio."""
    gae_lambda: Fraction | Auto = "auto"
    """ppo: GAE's lambda. auto is 0 on a finite model, and else the largest safe one up to 0.9."""
    envs: Annotated[int, Field(ge=1, le=10_000)] = 20
    """ppo: environments that are stepped side by side, over all workers."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        idle = {"ppo": ("samples",), "model-based": _PPO_KEYS, "exact": ("samples", *_PPO_KEYS)}[self.name]
        idle = tuple(key for key in idle if key != "samples" or self.samples != "auto")
        self.refuse_if_set("learner", *idle, because=f"the {self.name} learner has no use for it")
        if self.minibatch > self.batch:
            raise InputError.at(
                "learner.minibatch", f"{self.minibatch} is more than learner.batch ({self.batch}). Lower it."
            )
        return self


class Evaluation(Settings):
    """The perturbed dynamics on which the trained policy is scored."""

    perturb: dict[Label, Annotated[list[Number], Field(min_length=1)]] = Field(default_factory=dict)
    """Parameters and their values. Every combination is scored. The default follows the radius or the ranges."""
    episodes: Annotated[int, Field(ge=2, le=10_000)] = 8
    """Gymnasium: independent rollouts at each point."""
    steps: Count = 2000
    """Gymnasium: the steps of a rollout that count."""
    burn_in: Annotated[int, Field(ge=0)] = 200
    """Gymnasium: the steps before those."""


class EveryMinute(Checkpointing):
    """When the run saves its state. It also saves when it is stopped, and at the end."""

    every: Count | Duration = "1m"
    """Sweeps or PPO iterations between checkpoints, or a time."""


class RobustJob(RlJob):
    RESUMABLE = (*(key for key in RlJob.RESUMABLE if key != "env"), "env.vars", "env.secrets", "env.pip")
    SCORING = ("evaluation", "baseline")
    FORKABLE = (*SCORING, *(f"learner.{key}" for key in _PPO_KEYS if key not in ("batch", "hidden")))
    MEMORY_ADVICE = "Start a run with a lower learner.batch, learner.envs or learner.samples."

    checkpoint: EveryMinute = EveryMinute()
    env: EnvSettings
    uncertainty: Uncertainty = Uncertainty()
    epsilon: Positive | Auto = "auto"
    """The reward per step that may be lost to discounting. auto is 1% of the rewards' range."""
    span: Positive | Literal["auto", "bounded", "halving"] = "auto"
    """A bound on the bias span, or how to find one. auto is bounded where that holds, and else halving."""
    learner: Learner = Learner()
    baseline: bool = False
    """Also train a non-robust learner on the same budget, and one on even draws from any ranges, as child runs."""
    evaluation: Evaluation = Evaluation()

    def trains_a_network(self) -> bool:
        return self.learner.name == "ppo"

    def total_steps(self) -> int | None:
        return math.ceil(self.learner.steps / self.learner.batch) if self.trains_a_network() else None

    def shortened(self) -> dict[str, Any]:
        if not self.trains_a_network():
            return {"checkpoint.every": 10, "baseline": False}
        steps = min(self.learner.steps, 6 * self.learner.batch)
        return {"learner.steps": steps, "checkpoint.every": 1, "baseline": False}

    def draws(self) -> bool:
        return self.learner.name != "exact"

    def resumes_exactly(self) -> bool:
        return self.episode_steps <= MOST_REPLAYED_STEPS

    def import_paths(self) -> list[str]:
        return [self.env.id] if self.env.id and self.env.is_import_path else []

    @property
    def training_radius(self) -> float:
        return self.uncertainty.radius if self.learner.robust and not self.uncertainty.ranges else 0.0

    @property
    def training_ranges(self) -> Ranges:
        """In an order that does not depend on the job file's, as a checkpoint has a column for each."""
        return dict(sorted(self.uncertainty.ranges.items(), reverse=True)) if self.learner.robust else {}

    @property
    def episode_steps(self) -> int:
        usual = 200 if self.uncertainty.ranges else 1000 if self.env.id else 25
        return usual if self.env.episode_steps == "auto" else self.env.episode_steps

    @property
    def has_bounded_span(self) -> bool:
        return self.uncertainty.set in ("contamination", "tv") and self.uncertainty.radius > 0

    @property
    def largest_lambda(self) -> float:
        """Up to here, fitting the critic to its robust target is a contraction."""
        return 1 - self.uncertainty.radius * {"double-sampling": 2, "parameters": 0}.get(self.uncertainty.set, 1)

    @property
    def has_robust_gain(self) -> bool:
        """A simulator has no set to score against, only the perturbations that the job lists."""
        return not self.env.id or bool(self.evaluation.perturb or self.uncertainty.ranges)

    def grid(self) -> list[dict[str, float]]:
        values, radius = self.evaluation.perturb, self.uncertainty.radius
        if not values and self.uncertainty.ranges:
            return default_grid(self.uncertainty.ranges)
        if not values and not self.env.id:
            most = float(LARGEST_RADIUS[self.uncertainty.set])
            values = {"radius": sorted({min(round(radius * share, 12), most) for share in (0, 0.5, 1, 1.5, 2)})}
        return (
            [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())] if values else []
        )

    def baselines(self) -> dict[str, "RobustJob"]:
        """The child runs, by name."""
        changes: dict[str, dict[str, Any]] = {
            "baseline": {"learner": self.learner.model_copy(update={"robust": False})}
        }
        if self.uncertainty.ranges and self.uncertainty.tail < 1:
            changes["randomized"] = {"uncertainty": self.uncertainty.model_copy(update={"tail": 1.0})}
        return {
            name: self.model_copy(
                update={"name": f"{self.name[:189]}-{name}", "baseline": False, "time_limit": None} | own
            )
            for name, own in changes.items()
            if self.baseline
        }

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        name, chosen = self.learner.name, self.uncertainty.set
        if chosen == "parameters" and not self.env.id:
            advice = "Give env.id, or for a finite model choose a set with a radius, such as tv."
            raise InputError.at("uncertainty.set", f"parameters are a simulator's. {advice}")
        if name == "ppo" and chosen not in ("contamination", "double-sampling", "parameters"):
            instead = "parameters" if self.env.id else "use learner.name=model-based"
            advice = f"Choose contamination or double-sampling, or {instead}."
            raise InputError.at(
                "uncertainty.set",
                f"ppo sees one next state, from which {chosen} cannot be estimated; model-based can. {advice}",
            )
        if name != "ppo" and self.env.id:
            raise InputError.at("learner.name", f"{name} needs a finite model, and env.id names a simulator. Use ppo.")
        if self.span == "bounded" and not self.has_bounded_span:
            raise InputError.at(
                "span", "is bounded only for contamination and tv with a radius. Use halving, or a number."
            )
        if self.learner.gae_lambda != "auto" and self.learner.gae_lambda > self.largest_lambda + 1e-12:
            advice = f"can make the robust critic diverge. Give at most {self.largest_lambda:g}."
            raise InputError.at("learner.gae_lambda", f"{self.learner.gae_lambda:g} {advice}")
        if self.baseline and not (self.training_radius or self.training_ranges):
            raise InputError.at("baseline", "would repeat this run, which is not robust itself. Remove it.")
        if (points := math.prod(map(len, self.evaluation.perturb.values()))) > _MOST_GRID_POINTS:
            raise InputError.at("evaluation.perturb", f"has {points:,} combinations. Keep it to {_MOST_GRID_POINTS:,}.")
        points = points if self.evaluation.perturb else len(self.grid()) or 1
        each = self.evaluation.burn_in + self.evaluation.steps
        if (steps := points * self.evaluation.episodes * each) > _MOST_SCORED_STEPS:
            size = f"{steps:,} steps: {points:,} points, {self.evaluation.episodes:,} episodes, and {each:,} steps"
            raise InputError.at("evaluation", f"plays {size} with the burn_in. Keep it to {_MOST_SCORED_STEPS:,}.")
        if not self.env.id:
            because = "a finite model is scored exactly"
            self.evaluation.refuse_if_set("evaluation", "episodes", "steps", "burn_in", because=because)
        if name != "ppo":
            self.env.refuse_if_set("env", "episode_steps", because="only ppo plays episodes")
        return self

    @model_validator(mode="after")
    def _ranked_by_a_reported_gain(self) -> Self:
        if (
            not self.tune
            or self.has_robust_gain
            or any(key.startswith("evaluation.perturb") for key in self.tune.space)
        ):
            return self
        if self.tune.metric == "robust_gain":
            advice = "List some, as {mass: [0.5, 2]}, or rank by nominal_gain."
            raise InputError.at("tune.metric", f"a simulator has no robust_gain without evaluation.perturb. {advice}")
        return self.model_copy(
            update={"tune": self.tune.model_copy(update={"metric": self.tune.metric or "nominal_gain"})}
        )
