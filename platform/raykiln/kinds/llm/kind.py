"""The kind `llm.pretrain`."""

from collections.abc import Sequence
from pathlib import Path

from raykiln.kinds.llm.comparability import redefines
from raykiln.kinds.llm.pins import hub_pins
from raykiln.kinds.llm.plan import check
from raykiln.kinds.llm.settings import PretrainJob
from raykiln.plugins.interface import Kind, Objective


def _early_stopping_warnings(jobs: Sequence[PretrainJob]) -> list[str]:
    if len({bool(job.optimizer.blockwise) for job in jobs}) < 2:
        return []
    return [
        "Blockwise LR trails plain AdamW until late in a run, so ASHA would stop its trials before they overtake. "
        "Set tune.scheduler=none, or sweep the two apart."
    ]


PRETRAIN = Kind(
    name="llm.pretrain",
    summary="Pretrain GPT-2 or LLaMA on text, with Blockwise LR under DeepSpeed ZeRO.",
    job=PretrainJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("val/loss", "min", fallback="val/bits_per_byte"),
    metrics=lambda job: [
        Objective("val/bits_per_byte"),
        *(Objective(f"val/loss/{name}") for name in job.data.mix),
        Objective("train/loss"),
        Objective("tokens_per_second", "max"),
        Objective("peak_memory_mib"),
    ],
    redefines=redefines,
    early_stopping_warnings=_early_stopping_warnings,
    check=check,
    preflight="raykiln.kinds.llm.pretrain:preflight",
    preflight_as_begun="raykiln.kinds.llm.pretrain:preflight",
    pins=hub_pins,
    run="raykiln.kinds.llm.pretrain:run",
    load_model="raykiln.kinds.llm.trained:load_model",
    export="raykiln.kinds.llm.trained:export",
    load_export="raykiln.kinds.llm.trained:load_export",
    serve="raykiln.kinds.llm.serving:serve",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "deepspeed", "tokenizers", "datasets"),
)
