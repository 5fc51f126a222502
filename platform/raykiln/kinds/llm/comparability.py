"""Which settings change what a language model's metrics measure."""

from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.settings import PretrainJob

_TRAINING_TEXT = ("files", "dataset", "subset", "split")
_OTHERS = ("mix", "eval_tokens", "tokenizer", "vocab_size")
_ALL_TEXT = tuple(name for name in DataSettings.model_fields if name not in (*_TRAINING_TEXT, *_OTHERS))
"""The keys that say what is held out, and how files are read."""


def redefines(job: PretrainJob, key: str, metric: str) -> str | None:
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
