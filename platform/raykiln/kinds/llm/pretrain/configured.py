"""A new model of any architecture, from `model.config`."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from raykiln.errors import InputError, suggest
from raykiln.kinds.llm.base import any_shape, on_this_machine
from raykiln.kinds.llm.data.corpus import Corpus
from raykiln.kinds.llm.hf import auto
from raykiln.kinds.llm.hf.config import own_shape
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE
from raykiln.kinds.llm.hf.screening import Allowed, read_config
from raykiln.kinds.llm.model.shape import Shape
from raykiln.kinds.llm.pretrain.settings import PretrainJob
from raykiln.kinds.llm.start import Start
from raykiln.spec.files import blaming
from raykiln.storage.cache import cached
from raykiln.storage.store import Store

_OLDER_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim", "torch_dtype")


def planned_shape(job: PretrainJob, vocab: int) -> Shape:
    with tempfile.TemporaryDirectory(prefix="raykiln-config-") as scratch:
        (folder := Store(Path(scratch))).write_json(CONFIG_FILE, _complete(job, vocab))
        return _shape(job, folder)


def new_start(job: PretrainJob, corpus: Corpus, cache: Store) -> Start:
    config = _complete(job, corpus.vocab)
    key = hashlib.sha256(json.dumps(["config", config], sort_keys=True).encode()).hexdigest()[:32]
    store = cached(cache / "models", key, lambda store: store.write_json(CONFIG_FILE, config))
    return Start(_shape(job, on_this_machine(store)), store, corpus.conventions)


def _shape(job: PretrainJob, folder: Store) -> Shape:
    with blaming("model.config", but=("optimizer.",)):
        return own_shape(folder) or any_shape(folder, Allowed(), job.optimizer.blocks)


def _complete(job: PretrainJob, vocab: int) -> dict[str, Any]:
    """With the defaults of `transformers`, and a vocabulary that holds the tokenizer's."""
    given = job.model.config
    with blaming("model.config"), tempfile.TemporaryDirectory(prefix="raykiln-config-") as scratch:
        if isinstance(given, str):
            if not (path := Path(given, CONFIG_FILE) if Path(given).is_dir() else Path(given)).is_file():
                raise InputError(f"there is no file {path}. Give a config.json, or its keys.")
            values = read_config(Store(path.parent), path.name)
        else:
            _require_known_keys(values := dict(given or {}))
        if "auto_map" in values and values["model_type"] not in CONFIG_MAPPING:
            raise InputError("has an architecture that comes with its own code. Start from its model.init_from.")
        # The tokenizer decides the special ids. A padding id would also keep its embedding from being trained.
        values = {key: each for key, each in values.items() if key not in ("auto_map", "architectures")}
        values |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        size = values.get("vocab_size") or 0
        values["vocab_size"] = max(size, vocab) if isinstance(size, int) else size
        (folder := Store(Path(scratch))).write_json(CONFIG_FILE, values)
        config = auto.load_config(folder, Allowed(), "the model")
        return dict(json.loads(config.to_json_string()))


def _require_known_keys(values: dict[str, Any]) -> None:
    """`transformers` would keep a misspelt key, and use the default."""
    if not isinstance(kind := values.get("model_type"), str):
        raise InputError("needs model_type, such as qwen3, mistral or gemma2. Add it.")
    if kind in CONFIG_MAPPING:
        with auto.explaining(f"The config of {kind}", "Give a config.json."):
            usual = CONFIG_MAPPING[kind]()
        known = {*usual.to_dict(), *usual.attribute_map}
        if unknown := [key for key in values if key not in known and key not in _OLDER_KEYS]:
            raise InputError(f"{kind} has no key {unknown[0]!r}. {suggest(unknown[0], sorted(known))}")
