"""The settings of a `psro` job."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raykiln.engines.rl.settings import Fraction, RlJob, Weight, Widths
from raykiln.errors import InputError
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.spec.job import Checkpointing
from raykiln.spec.values import Auto, Count, Duration, Positive, Settings

SolverName = Literal["nash", "max-welfare-nash", "max-welfare-cce", "uniform", "prd", "rrd", "alpha-rank"]
Criterion = Literal["max-min", "max-welfare", "min-welfare", "uniform", "previous-response"]
Decisions = Annotated[int, Field(ge=1, le=10**8)]
Episodes = Annotated[int, Field(ge=2, le=10**7)]

_MOST_ITERATIONS = {"alpha-rank": 200, "max-welfare-cce": 1000}
"""Their matrices grow with the fourth and the third power of the iterations, to about 16 GB at these."""


class SolverOptions(Settings):
    """Settings of single meta-solvers."""

    regret: Weight | tuple[Weight, Weight] | Auto = "auto"
    """rrd stops below this regret, in payoff units, or moves from [first, last]. auto is 0.1% of the payoffs' range."""
    alpha: Positive = 5.0
    """alpha-rank's selection intensity, on payoffs scaled to a range of 1."""


class OracleSettings(Settings):
    """How responses are found."""

    name: Literal["ppo", "sac", "exact"] = "ppo"
    """ppo and sac learn with RLlib. exact walks the game tree, so it needs a small game."""
    steps: Annotated[int, Field(ge=1, le=10**11)] = 40_000
    """The learner's decisions for one response. Episodes are never cut, so it may take a few more."""
    start: Literal["fresh", "warm"] = "fresh"
    """A response's first weights: fresh, or warm, which are the newest member's."""
    batch: Decisions = 1000
    """Decisions sampled between two rounds of learning."""
    minibatch: Decisions = 500
    """Decisions in one gradient step."""
    epochs: Annotated[int, Field(ge=1, le=10**4)] = 2
    """How often a decision is trained on; for sac, on average."""
    lr: Positive = 3e-3
    """Adam's learning rate; for sac, the actor's. In a large game, ppo's falls to a tenth in each response."""
    hidden: Widths = [64, 64]  # noqa: RUF012
    """The widths of the networks' hidden layers."""
    discount: Fraction = 1.0
    """Per decision. It changes how a response learns, never how it is scored."""
    entropy: Weight = 0.01
    """ppo's entropy bonus, or sac's fixed temperature."""
    reward_scale: Positive | Auto = "auto"
    """Multiplies the rewards that the learner sees. auto is 1 over the spread of returns under random play."""
    gae_lambda: Fraction = 0.95
    """ppo: the lambda of generalised advantage estimation."""
    clip: Positive = 0.2
    """ppo: the bound on the probability ratio."""
    critic_lr: Positive = 1e-2
    """sac: the learning rate of the two Q-networks."""
    replay: Decisions = 100_000
    """sac: decisions in the replay buffer."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.05
    """sac: how far the target networks move at each gradient step."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        idle = {"ppo": ["critic_lr", "replay", "tau"], "sac": ["gae_lambda", "clip"]}
        keys = idle.get(self.name) or [key for key in type(self).model_fields if key != "name"]
        self.refuse_if_set("oracle", *keys, because=f"the {self.name} oracle has no use for it")
        return self


class PayoffSettings(Settings):
    """How the cells of the empirical game are filled."""

    exact: bool | Auto = "auto"
    """Compute them on the game tree. auto does where the game is small, and else simulates."""
    episodes: Episodes = 500
    """Episodes for each simulated cell."""


class RegretSettings(Settings):
    """How regret is bounded where the game is too large for exact NashConv."""

    every: Count = 1
    """Iterations between bounds. The last has one. Each costs a further response while exploration is on."""
    episodes: Episodes = 2000
    """Episodes that score the mixtures, and each deviation from them."""
    budget: Annotated[int, Field(ge=1, le=1000)] = 4
    """The responses of the last bound learn for this many times oracle.steps."""


class ExplorationSettings(Settings):
    """Ex²PSRO: responses are pulled toward an exploration policy."""

    criterion: Criterion = "max-min"
    """Which episodes that policy imitates; or it is uniform, or the previous response."""
    beta: Weight = 4.0
    """The first weight of the KL term."""
    anneal: Annotated[int, Field(ge=1, le=10**9)] | Auto = "auto"
    """The iterations over which the weight falls to 0. auto is two thirds of the job's."""
    episodes: Annotated[int, Field(ge=1, le=10**7)] = 20
    """How many of the best episodes the buffer keeps."""
    clone_steps: Annotated[int, Field(ge=1, le=10**7)] = 200
    """Gradient steps that fit the exploration policy to the buffer."""

    @property
    def keeps_episodes(self) -> bool:
        return self.criterion not in ("uniform", "previous-response")


class EveryIteration(Checkpointing):
    """When the run saves its state. It also saves when it is stopped, and at the end."""

    every: Count | Duration = 1
    """Iterations between checkpoints, or a time such as 10m."""


class PsroJob(RlJob):
    FORKABLE = (
        *("iterations", "solver", "solver_options", "regret", "exploration.beta", "exploration.anneal"),
        *(f"oracle.{key}" for key in OracleSettings.model_fields if key not in ("name", "hidden")),
    )
    MEMORY_ADVICE = "Start a run with a lower oracle.batch, oracle.replay or payoffs.episodes."

    checkpoint: EveryIteration = EveryIteration()
    game: GameSettings
    iterations: Annotated[int, Field(ge=1, le=10**5)] = 15
    """Each adds one response to each population."""
    solver: SolverName = "nash"
    """The meta-solver, which mixes each population."""
    solver_options: SolverOptions = SolverOptions()
    oracle: OracleSettings = OracleSettings()
    payoffs: PayoffSettings = PayoffSettings()
    regret: RegretSettings = RegretSettings()
    exploration: ExplorationSettings | None = None
    """Leave it out, or set it to null, for plain PSRO."""

    def trains_a_network(self) -> bool:
        return self.oracle.name != "exact"

    def total_steps(self) -> int:
        return self.iterations

    def shortened(self) -> dict[str, Any]:
        steps = {"oracle.steps": min(self.oracle.steps, 4 * self.oracle.batch)} if self.trains_a_network() else {}
        return {"iterations": min(self.iterations, 3), "checkpoint.every": 1, **steps}

    def draws(self) -> bool:
        return self.trains_a_network()

    def import_paths(self) -> list[str]:
        return [self.game.pettingzoo] if self.game.pettingzoo else []

    def local_files(self) -> dict[str, list[Path]]:
        """Not the paths among an environment's arguments, which every worker would need."""
        return {text: files for text, files in super().local_files().items() if text == self.game.file}

    def beta(self, iteration: int) -> float:
        """The KL term's weight. The first response has nothing to imitate yet."""
        if self.exploration is None or iteration == 1:
            return 0.0
        anneal = self.exploration.anneal
        span = math.ceil(self.iterations * 2 / 3) if anneal == "auto" else anneal
        return self.exploration.beta * max(0.0, 1 - (iteration - 1) / span)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.exploration and not self.trains_a_network():
            advice = "shapes how responses learn, and the exact oracle does not learn. Use ppo or sac, or remove it."
            raise InputError.at("exploration", advice)
        if self.iterations > (most := _MOST_ITERATIONS.get(self.solver, self.iterations)):
            advice = f"{self.solver} would run out of memory past {most:,}. Lower it, or choose another solver."
            raise InputError.at("iterations", f"is {self.iterations:,}, and {advice}")
        for key, solver in (("regret", "rrd"), ("alpha", "alpha-rank")):
            if self.solver != solver:
                self.solver_options.refuse_if_set("solver_options", key, because=f"only the solver {solver} uses it")
        if self.game.payoffs:
            because = "a table's cells are computed exactly"
            if self.payoffs.exact is False:
                raise InputError.at("payoffs.exact", f"{because}. Remove it.")
            self.payoffs.refuse_if_set("payoffs", "episodes", because=because)
        return self
