"""The kind `llm.plugin`."""

from pathlib import Path

from raykiln.kinds.llm.base import check_base
from raykiln.kinds.llm.data.pair_settings import check_pairs, redefines_rows
from raykiln.kinds.llm.plugin.settings import PluginJob
from raykiln.sdk import Kind, Objective, Plan, is_under


def check(job: PluginJob, workers: int) -> Plan:
    cache = f"at most {job.cache_mib:,} MiB, which `check --deep` counts"
    return Plan(check_base(job) | check_pairs(job.data) | {"plugin": describe(job), "base_pass": cache})


def describe(job: PluginJob) -> str:
    shape = job.plugin
    return f"{shape.layers} layer{'s' * (shape.layers > 1)}, {shape.heads} heads, width {shape.width}"


def redefines(job: PluginJob, key: str, metric: str) -> str | None:
    if key == "context" or redefines_rows(job.data, key):
        return "the validation rows"
    if metric == "bleu":
        return "the prompts or the words that are counted" if is_under(key, "bleu") else None
    return "the tokens" if key == "base" else None


PLUGIN = Kind(
    name="llm.plugin",
    summary="Adapt a frozen language model to your prompts and answers, from its logits alone.",
    job=PluginJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("val_loss", "min"),
    metrics=lambda job: [Objective("bleu", "max")] if job.bleu.prompts else [],
    redefines=redefines,
    check=check,
    preflight="raykiln.kinds.llm.plugin.preflight:preflight",
    run="raykiln.kinds.llm.plugin.run:run",
    model="raykiln.kinds.llm.plugin.model:Plugin",
    report="raykiln.kinds.llm.plugin.report:report",
    examples="raykiln.kinds.llm.plugin.conformance:examples",
    score="raykiln.kinds.llm.plugin.conformance:score",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "transformers", "accelerate", "sacrebleu"),
    extra="llm",
)
