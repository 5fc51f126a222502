"""The kind `llm.kv-compress`."""

from pathlib import Path

from raykiln.kinds.llm.kv_compress.settings import KvCompressJob, check
from raykiln.sdk import Kind, Objective, is_under

_PACKAGE = "raykiln.kinds.llm.kv_compress"


def _redefines(job: KvCompressJob, key: str, metric: str) -> str | None:
    if key == "base":
        return "the model whose answers are compared"
    only_calibrates = bool(job.data.val_files) and is_under(
        key, "data.files", "data.dataset", "data.subset", "data.split"
    )
    if is_under(key, "data", "window_tokens", "eval_tokens", "recent_tokens") and not only_calibrates:
        return "the tokens that are scored"
    return None


KV_COMPRESS = Kind(
    name="llm.kv-compress",
    summary="Shrink a language model's key-value cache to 2 or 3 bits a value, with AQUA-KV.",
    job=KvCompressJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("kl", "min"),
    metrics=lambda job: [Objective("perplexity")],
    redefines=_redefines,
    check=check,
    preflight=f"{_PACKAGE}.preflight:preflight",
    run=f"{_PACKAGE}.method:run",
    model=f"{_PACKAGE}.model:CompressedModel",
    report=f"{_PACKAGE}.report:report",
    examples=f"{_PACKAGE}.conformance:examples",
    score=f"{_PACKAGE}.conformance:score",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "transformers", "accelerate", "tokenizers"),
    extra="llm",
)
