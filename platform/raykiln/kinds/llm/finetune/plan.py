"""The quick check of an `llm.finetune` job. This imports nothing heavy."""

from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.llm.base import any_shape, describe, on_this_machine
from raykiln.kinds.llm.data.pair_settings import check_pairs
from raykiln.kinds.llm.finetune.settings import USUAL_CONTEXT, FinetuneJob
from raykiln.kinds.llm.memory import block_facts
from raykiln.kinds.llm.model.shape import AnyShape
from raykiln.kinds.llm.origin import Origin, blaming_init_from
from raykiln.plugins.interface import Plan
from raykiln.runs.references import is_ready


def check(job: FinetuneJob, workers: int) -> Plan:
    facts, source = check_pairs(job.data) | job.train.length(), job.model.init_from
    allowed = job.model.allowed("model.")
    with blaming_init_from():
        name = describe(source, allowed)
        if not (folder := is_ready(source) and Origin.at(source, allowed).description()):
            return Plan({"model": name} | facts)
        shape = any_shape(on_this_machine(folder, weights=False), allowed, job.optimizer.blocks, job.lora)
    return Plan(model_facts(job, shape) | facts)


def context_for(job: FinetuneJob, shape: AnyShape) -> int:
    if job.model.context == "auto":
        return min(shape.context, USUAL_CONTEXT)
    if job.model.context > shape.context:
        advice = f"is {job.model.context}, and {job.model.init_from} has {shape.context} positions. Lower it."
        raise InputError.at("model.context", advice)
    return job.model.context


def model_facts(job: FinetuneJob, shape: AnyShape) -> dict[str, Any]:
    return {
        "model": f"{shape.family}, {shape.layers} layers, width {shape.width}, context {context_for(job, shape)}",
        "parameters": shape.total - (shape.trained if job.lora else 0),
        "trained_parameters": shape.trained,
        **block_facts(shape),
        "peak_lr": job.optimizer.lr,
    }
