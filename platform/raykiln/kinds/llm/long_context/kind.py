"""The kind `llm.long-context`."""

from pathlib import Path

from raykiln.kinds.llm.base import check_base
from raykiln.kinds.llm.long_context.settings import LongContextJob
from raykiln.sdk import Kind, Objective, Plan, check_tables, is_under

_HERE = "raykiln.kinds.llm.long_context"


def check(job: LongContextJob, workers: int) -> Plan:
    return Plan(check_base(job) | check_tables(job, workers).facts)


def redefines(job: LongContextJob, key: str, metric: str) -> str | None:
    if is_under(key, "data"):
        return "the questions"
    return "how much of a long answer is scored" if (key, metric) == ("answers.tokens", "answer_loss") else None


LONG_CONTEXT = Kind(
    name="llm.long-context",
    summary="Answer questions about documents that are longer than a model's window, with ParallelComp.",
    job=LongContextJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("answer_loss"),
    metrics=lambda job: [Objective(name, "max") for name in ("exact_match", "contains_answer", "passage_recall")],
    redefines=redefines,
    check=check,
    preflight=f"{_HERE}.driver:preflight",
    run=f"{_HERE}.driver:run",
    report=f"{_HERE}.report:report",
    model=f"{_HERE}.model:LongContextModel",
    examples=f"{_HERE}.conformance:examples",
    score=f"{_HERE}.conformance:score",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "transformers", "tokenizers"),
    extra="llm",
)
