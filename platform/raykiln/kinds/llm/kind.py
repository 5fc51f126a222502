"""The kind `llm.pretrain`."""

from pathlib import Path

from raykiln.kinds import Kind, Objective
from raykiln.kinds.llm.plan import check
from raykiln.kinds.llm.settings import PretrainJob

PRETRAIN = Kind(
    name="llm.pretrain",
    summary="Pretrain GPT-2 or LLaMA on text, with Blockwise LR under DeepSpeed ZeRO.",
    job=PretrainJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("val/loss", "min"),
    check=check,
    preflight="raykiln.kinds.llm.pretrain:preflight",
    run="raykiln.kinds.llm.pretrain:run",
    load_model="raykiln.kinds.llm.trained:load_model",
)
