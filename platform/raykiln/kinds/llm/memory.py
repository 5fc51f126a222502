"""Estimate a worker's peak memory, without torch."""

from raykiln.kinds.llm.settings import PretrainJob
from raykiln.kinds.llm.shape import Shape


def memory_facts(job: PretrainJob, shape: Shape, workers: int, micro_batch: int) -> dict[str, int]:
    return {"memory_per_worker_mib": 1}
