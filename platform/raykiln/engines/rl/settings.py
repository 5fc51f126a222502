"""The base of the settings of every kind on this engine."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from raykiln.errors import InputError
from raykiln.spec.job import Job
from raykiln.spec.values import Count

Fraction = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Widths = Annotated[list[Count], Field(max_length=16)]


class RlJob(Job):
    """The workers simulate. Only the first can use a GPU, for the learner."""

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
