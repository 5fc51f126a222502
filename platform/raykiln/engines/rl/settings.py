"""The base of the settings of every kind on this engine."""

import itertools
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from raykiln.errors import InputError
from raykiln.spec.job import Job
from raykiln.spec.values import Count

_WIDEST, _MOST_WEIGHTS = 65_536, 200_000_000


def _fit_in_memory(widths: list[int]) -> list[int]:
    if (widest := max(widths, default=0)) > _WIDEST:
        raise ValueError(f"has a width of {widest:,}. Keep each to {_WIDEST:,}.")
    if (weights := sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))) > _MOST_WEIGHTS:
        raise ValueError(f"has {weights:,} weights between its layers. Keep them to {_MOST_WEIGHTS:,}.")
    return widths


Fraction = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Widths = Annotated[list[Count], Field(max_length=16), AfterValidator(_fit_in_memory)]


class RlJob(Job):
    """The workers simulate. Only the first can use a GPU, for the learner."""

    WHOLE_MODEL = "raykiln.engines.tasks.saved:whole_files"

    def trains_a_network(self) -> bool:
        raise NotImplementedError

    def gpu_workers(self) -> int:
        return int(self.trains_a_network())

    @model_validator(mode="after")
    def _gpus_have_work(self) -> Self:
        wanted = self.resources
        if not self.trains_a_network() and (wanted.gpu_type or wanted.gpus_per_worker not in (0, "auto")):
            key = "gpu_type" if wanted.gpu_type else "gpus_per_worker"
            raise InputError.at(f"resources.{key}", "this job trains no network, so a GPU would idle. Remove it.")
        if wanted.gpus_per_worker not in (0, 1, "auto"):
            raise InputError.at("resources.gpus_per_worker", "the learner drives one GPU. Set it to 1.")
        return self
