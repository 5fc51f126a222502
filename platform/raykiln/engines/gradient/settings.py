"""The `train` section, which is the same for every kind on this engine."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from raykiln.engines.gradient.optimizer_settings import CONVERGENT_KEYS
from raykiln.errors import InputError, nearest_multiples
from raykiln.spec.job import Job
from raykiln.spec.values import Auto, Count, Settings

Precision = Literal["auto", "fp32", "tf32", "bf16"]

FEWEST_PROBE_BATCHES, MOST_PROBE_BATCHES = 8, 100_000
_VERIFIED_STEPS = 30
_LIMITS = {"batch": 2**20, "clip": 1e30} | dict.fromkeys(("steps", "micro_batch", "log_every", "eval_every"), 10**9)


class TrainSettings(Settings):
    """How long to train, and how the work is spread."""

    steps: Count = 1000
    """Optimiser steps."""
    batch: Count = 24
    """Samples in a step, over all workers. The workers must be able to share it evenly."""
    micro_batch: Count | Auto = "auto"
    """The most samples that a worker takes at once. Gradient accumulation makes up the rest."""
    zero: Annotated[int, Field(ge=0, le=3)] | Auto = "auto"
    """The ZeRO stage: 1 shards the optimiser state, 2 also gradients, 3 also weights. auto is the lowest that fits."""
    offload: bool = False
    """Keep the optimiser's state and step on the CPU, and under ZeRO-3 the weights too. Slower, but fits more."""
    precision: Precision = "auto"
    """bf16 is autocast on fp32 weights, and auto picks it where it is fast. tf32 is fp32 with a GPU's TF32 products."""
    compile: bool | Auto = "auto"
    """Use torch.compile. auto does for long runs under ZeRO 0 to 2, if there is a C++ compiler."""
    clip: Annotated[float, Field(ge=0)] = 1.0
    """The largest global gradient norm. 0 turns clipping off."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass: less memory, about a third more work."""
    log_every: Count = 1
    """Steps between logged points."""
    eval_every: Count | Auto = "auto"
    """Steps between validations. auto keeps them to about a tenth of the run. The last step has one."""
    patience: Count | None = None
    """End the run once this many validations in a row have not beaten the best one."""
    probe_every: Annotated[int, Field(ge=0)] = 0
    """Steps between probes of the gradient's noise and the loss's curvature. They leave the training curve as it is."""
    probe_batches: Annotated[int, Field(ge=FEWEST_PROBE_BATCHES, le=MOST_PROBE_BATCHES)] | Auto = "auto"
    """The batches that a probe draws. More measure a smaller gradient. auto is 32, or up to 512 where that is cheap."""

    # Not in the fields' types, which a kind replaces when it gives one another default.
    @field_validator(*_LIMITS)
    @classmethod
    def _within_its_limit(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int | float) and value > (limit := _LIMITS[info.field_name or ""]):
            raise ValueError(f"{value:,} is over the limit of {limit:,}. Give a smaller number.")
        return value


class SmallTrainSettings(TrainSettings):
    """Of a small network whose answers must be precise, which neither bf16 nor the compiler would repay."""

    precision: Precision = "fp32"
    """bf16 is autocast on fp32 weights, and auto picks it where it is fast. tf32 is fp32 with a GPU's TF32 products."""
    compile: bool = False
    """Use torch.compile."""


class EpochSettings(TrainSettings):
    """Of a kind whose steps follow from the size of its data."""

    USUAL_EPOCHS: ClassVar[int] = 10

    epochs: Annotated[Count, Field(le=10**9)] | None = None
    """Passes over the training set. With neither this nor steps, there are 10."""
    steps: Count | None = None  # type: ignore[assignment]
    """Optimiser steps, in place of epochs."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps:
            advice = "Remove one. On the command line, that is train.epochs=null or train.steps=null."
            raise InputError.at("train.steps", f"and train.epochs both say how long to train. {advice}")
        return self

    def epoch_steps(self, samples: int) -> int:
        return -(-samples // self.batch)

    def planned_epochs(self) -> int:
        return self.epochs or self.USUAL_EPOCHS

    def steps_over(self, samples: int) -> int:
        return self.steps or self.planned_epochs() * self.epoch_steps(samples)

    def length(self) -> dict[str, int]:
        return {"steps": self.steps} if self.steps else {"epochs": self.planned_epochs()}


class GradientJob(Job):
    RESUMABLE: ClassVar[tuple[str, ...]] = (
        *Job.RESUMABLE,
        "train.micro_batch",
        "train.zero",
        "train.offload",
        "train.precision",
        "train.compile",
        "train.activation_checkpointing",
        "train.log_every",
        "train.eval_every",
        "train.patience",
        "train.probe_every",
        "train.probe_batches",
    )
    DECISIVE = (*Job.DECISIVE, "train.precision", "train.eval_every", "train.patience")
    # Not the batch: with the step, it sets the place in the data.
    FORKABLE: ClassVar[tuple[str, ...] | None] = (
        "train.steps",
        "train.clip",
        *(f"optimizer.{key}" for key in ("lr", "warmup_steps", "min_lr_fraction", "betas", "eps", "weight_decay")),
        *(f"optimizer.{key}" for key in CONVERGENT_KEYS),
    )
    WHOLE_MODEL = "raykiln.engines.gradient.trained:whole_model"
    IMPORT_ENGINE = "raykiln.engines.gradient.trainer:import_engine"
    BORROWS_CPUS = True
    DETERMINISTIC: ClassVar[bool] = False
    """Whether its operations are known to repeat bit for bit on several CPU threads, with no switch of torch's."""
    MEMORY_ADVICE: ClassVar[str] = (
        "Resume with a lower train.micro_batch, with train.activation_checkpointing=true, or on more workers with a "
        "higher train.zero. On GPUs, train.offload=true moves state to the CPU."
    )

    train: TrainSettings = TrainSettings()

    @property
    def shards(self) -> int:
        """Workers that share each sample. Each such group is one replica, and the replicas share the batch."""
        return 1

    def total_steps(self) -> int:
        return self.train.steps

    def shortened(self) -> dict[str, Any]:
        steps = min(self.train.steps, _VERIFIED_STEPS)
        every = {"checkpoint.every": max(1, steps // 3), "train.log_every": 1, "train.eval_every": steps}
        return {"train.steps": steps, "optimizer.warmup_steps": "auto", **every}

    def draws(self) -> bool:
        return True

    def on_one_worker(self) -> Self:
        unsharded = {"train": self.train.model_copy(update={"shards": 1})} if self.shards > 1 else {}
        return super().on_one_worker().model_copy(update=unsharded)

    def worker_counts(self) -> list[int]:
        whole_groups = (count for count in super().worker_counts() if count % self.shards == 0)
        return [count for count in whole_groups if self.train.batch % (count // self.shards) == 0]

    @model_validator(mode="after")
    def _workers_can_share_the_work(self) -> Self:
        counts, batch, shards = super().worker_counts(), self.train.batch, self.shards
        if all(count % shards for count in counts):
            advice = f"Try {nearest_multiples(counts[0], shards)} workers, or fewer shards."
            raise InputError.at("train.shards", f"{shards} does not divide resources.workers ({counts[0]}). {advice}")
        if not self.worker_counts():
            replicas = min(count // shards for count in counts if count % shards == 0)
            over = "resources.workers" if shards == 1 else "the replicas, resources.workers / train.shards"
            advice = f"Try {nearest_multiples(batch, replicas)}."
            raise InputError.at("train.batch", f"{batch} cannot be split evenly over {over} ({replicas}). {advice}")
        if self.train.offload and self.train.zero == 0:
            raise InputError.at("train.offload", "needs a sharded optimiser. Set train.zero to 1, 2 or 3.")
        if self.resources.gpus_per_worker not in (0, 1, "auto"):
            advice = "a worker drives one GPU. Set it to 1, and resources.workers to the number of GPUs."
            raise InputError.at("resources.gpus_per_worker", advice)
        return self


def micro_batches(rows: range, most: int) -> list[range]:
    """`rows` in as few parts of at most `most` as will do, as even as they can be."""
    count = -(-len(rows) // most)
    return [rows[len(rows) * index // count : len(rows) * (index + 1) // count] for index in range(count)]


def weighted_rows(parts: list[range], samples: int) -> list[tuple[range, float]]:
    """A worker's micro-batches in a batch of `samples`, each with its share of that batch.

    One that a short batch leaves empty takes the batch's first rows, with a share of 0.
    """
    kept = (range(part.start, min(part.stop, samples)) for part in parts)
    return [(rows or range(min(len(parts[0]), samples)), len(rows) / samples) for rows in kept]
