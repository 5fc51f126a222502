"""The kind `llm.pretrain`."""

from collections.abc import Sequence
from pathlib import Path

from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.pretrain.plan import check
from raykiln.kinds.llm.pretrain.settings import PretrainJob, hub_pins
from raykiln.plugins.interface import Kind, Objective

_TRAINING_TEXT = ("files", "dataset", "subset", "split")
_OTHERS = ("mix", "eval_tokens", "tokenizer", "vocab_size")
_ALL_TEXT = tuple(name for name in DataSettings.model_fields if name not in (*_TRAINING_TEXT, *_OTHERS))
"""The keys that say what is held out, and how files are read."""


def _early_stopping_warnings(jobs: Sequence[PretrainJob]) -> list[str]:
    if len({bool(job.optimizer.blockwise) for job in jobs}) < 2:
        return []
    return [
        "Blockwise LR trails plain AdamW until late in a run, so ASHA would stop its trials before they overtake. "
        "Set tune.scheduler=none, or sweep the two apart."
    ]


def redefines(job: PretrainJob, key: str, metric: str) -> str | None:
    """What this metric measures that another value of the key would change."""
    source, name = _data_key(key)
    one_source = metric.removeprefix("val/loss/") if metric.startswith("val/loss/") else None
    if metric.startswith("val/") and not (source and one_source not in (None, source)):
        cut_from_training = name in _TRAINING_TEXT and not job.data.sources().get(source, job.data).val_files
        if cut_from_training or name in (*_ALL_TEXT, "eval_tokens"):
            return "the validation text"
        if name == "weight" and not one_source:
            return "the weights of the sources' losses"
    if metric == "train/loss" and name in (*_TRAINING_TEXT, *_ALL_TEXT, "weight"):
        return "the training text"
    is_per_token = metric not in ("val/bits_per_byte", "peak_memory_mib")
    return "the tokens" if is_per_token and _sets_the_tokens(job, key, name) else None


def _data_key(key: str) -> tuple[str, str]:
    """The source of the mix and the key inside it. Each is empty where there is none."""
    match key.split("."):
        case ["data", "mix", source, name]:
            return source, name
        case ["data", name]:
            return "", name
    return "", ""


def _sets_the_tokens(job: PretrainJob, key: str, name: str) -> bool:
    data = job.data
    if data.files and all(pattern.lower().endswith((".bin", ".npy")) for pattern in data.files):
        return False
    if key == "data.tokenizer":
        return True
    if job.model.init_from and data.tokenizer == "auto":
        return key == "model.init_from"
    return data.text_tokenizer.startswith("bpe:") and name in (*_TRAINING_TEXT, *_ALL_TEXT)


PRETRAIN = Kind(
    name="llm.pretrain",
    summary="Pretrain a language model on text, with Blockwise LR under DeepSpeed ZeRO.",
    job=PretrainJob,
    template=Path(__file__).parent.joinpath("pretrain/template.yaml").read_text(encoding="utf-8"),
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
    preflight="raykiln.kinds.llm.pretrain.driver:preflight",
    preflight_as_begun="raykiln.kinds.llm.pretrain.driver:preflight",
    pins=hub_pins,
    run="raykiln.kinds.llm.pretrain.driver:run",
    examples="raykiln.kinds.llm.pretrain.conformance:examples",
    score="raykiln.kinds.llm.pretrain.conformance:score",
    report="raykiln.kinds.llm.pretrain.report:report",
    model="raykiln.kinds.llm.trained:LanguageModel",
    load_model="raykiln.kinds.llm.trained:load_model",
    serve="raykiln.kinds.llm.trained:serve",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "deepspeed", "tokenizers", "datasets"),
)
