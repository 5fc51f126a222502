"""The kind `llm.finetune`."""

from pathlib import Path

from raykiln.kinds.llm.data.pair_settings import redefines_rows
from raykiln.kinds.llm.finetune.plan import check
from raykiln.kinds.llm.finetune.settings import FinetuneJob
from raykiln.kinds.llm.hf.screening import LIBRARIES
from raykiln.plugins.interface import Kind, Objective


def redefines(job: FinetuneJob, key: str, metric: str) -> str | None:
    if metric not in ("val/loss", "train/loss"):
        return None
    if key == "model.init_from":
        return "the tokens"
    changes_rows = redefines_rows(job.data, key) if metric == "val/loss" else key.startswith("data.")
    return "the rows that are scored" if changes_rows or key == "model.context" else None


FINETUNE = Kind(
    name="llm.finetune",
    summary="Fine-tune a language model on prompts and answers, or on chats, with LoRA or in full.",
    job=FinetuneJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("val/loss"),
    metrics=lambda job: [
        Objective("train/loss"),
        Objective("scored_tokens_per_second", "max"),
        Objective("peak_memory_mib"),
    ],
    redefines=redefines,
    check=check,
    preflight="raykiln.kinds.llm.finetune.driver:preflight",
    run="raykiln.kinds.llm.finetune.driver:run",
    examples="raykiln.kinds.llm.finetune.conformance:examples",
    score="raykiln.kinds.llm.finetune.conformance:score",
    report="raykiln.kinds.llm.finetune.report:report",
    model="raykiln.kinds.llm.finetune.tuned:TunedModel",
    load_model="raykiln.kinds.llm.finetune.tuned:load_model",
    export="raykiln.kinds.llm.finetune.tuned:export",
    workers_read_cache=True,
    workers_read_files=False,
    packages=(*LIBRARIES, "deepspeed", "peft"),
    extra="llm",
)
