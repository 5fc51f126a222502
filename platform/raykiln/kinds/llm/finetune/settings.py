"""The settings of an `llm.finetune` job."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from raykiln.engines.gradient.optimizer_settings import Beta, with_convergent_defaults
from raykiln.engines.gradient.settings import EpochSettings, GradientJob
from raykiln.kinds.llm.data.pair_settings import PairData
from raykiln.kinds.llm.hf.screening import Trust
from raykiln.kinds.llm.model.shape import LARGEST
from raykiln.kinds.llm.optim.settings import BlockRatios, OptimizerSettings
from raykiln.runs.references import ModelRef
from raykiln.spec.values import Auto, Count, Labels, Positive, Settings

USUAL_CONTEXT = 4096
_FULL_RATE, _LORA_RATE = 2e-5, 4e-4
_VERIFIED_STEPS = 6


class BaseSettings(Trust):
    """The model to fine-tune."""

    init_from: ModelRef
    """A hub id, a Hugging Face folder, a run or models:/NAME@alias."""
    context: Annotated[int, Field(ge=2, le=LARGEST["context"])] | Auto = "auto"
    """The most tokens in a row. auto is the model's own limit, up to 4,096."""


class LoraSettings(Settings):
    """Train a low-rank adapter, and leave the model's own weights as they are. null trains every weight."""

    rank: Annotated[Count, Field(le=4096)] = 16
    """The adapter's rank."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by alpha / rank, so the best rate changes little with the rank."""
    targets: Auto | Annotated[Labels, Field(min_length=1)] = "auto"
    """The linear layers to adapt, by the ends of their names. auto is all but the head, routers and routed experts."""


class FinetuneOptimizer(OptimizerSettings):
    """The optimiser and its schedule."""

    lr: Positive = _LORA_RATE
    """The peak rate. The default is 4e-4 with LoRA, and 2e-5 without. adam-convergent takes ten times that."""
    blockwise: bool | BlockRatios = False
    """Blockwise LR: true for the usual ratios of pretraining, or such as {emb: 8}."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Adam's decay rates."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decoupled weight decay."""


class FinetuneTrain(EpochSettings):
    """How long to train, and how the work is spread."""

    USUAL_EPOCHS = 3

    epochs: Annotated[Count, Field(le=10**6)] | None = None
    """Passes over the training rows. With neither this nor steps, there are 3."""
    batch: Count = 16
    """Rows in a step, over all workers. The workers must be able to share it evenly."""
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """Validation prompts that are answered before training and at each better validation, for the report."""


class FinetuneJob(GradientJob):
    """Teach a language model the answers to prompts."""

    FORKABLE = (*(GradientJob.FORKABLE or ()), "train.epochs", "optimizer.schedule", "optimizer.blockwise")
    CARRY_MODEL = "raykiln.kinds.llm.base:carried_base"

    model: BaseSettings
    data: PairData
    lora: LoraSettings | Literal[False] = LoraSettings()
    """null trains every weight."""
    optimizer: FinetuneOptimizer = FinetuneOptimizer()
    train: FinetuneTrain = FinetuneTrain()

    @model_validator(mode="before")
    @classmethod
    def _with_or_without_lora(cls, values: Any) -> Any:
        """Here alone, null is not the default."""
        if not isinstance(values, dict):
            return values
        given = values.get("lora", {})
        lora = False if given is None else {} if given is True else given
        optimizer = values.get("optimizer") or {}
        if isinstance(optimizer, dict) and optimizer.get("lr") is None:
            usual = _FULL_RATE if lora is False else _LORA_RATE
            optimizer = with_convergent_defaults(optimizer, usual)
            optimizer = optimizer | {"lr": optimizer.get("lr") or usual}
        return values | {"lora": lora, "optimizer": optimizer}

    def total_steps(self) -> int | None:  # type: ignore[override]
        return self.train.steps

    def shortened(self) -> dict[str, Any]:
        steps = min(self.train.steps or _VERIFIED_STEPS, _VERIFIED_STEPS)
        every = {"checkpoint.every": max(1, steps // 3), "train.eval_every": steps, "train.log_every": 1}
        return every | {"train.steps": steps, "train.epochs": None, "optimizer.warmup_steps": "auto"}

    def local_files(self) -> dict[str, list[Path]]:
        return self.model.with_trusted_files(super().local_files(), self.model.init_from)
