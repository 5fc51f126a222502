"""Find a trained model: a run, a Hugging Face folder, or a hub id. This imports nothing heavy."""

import contextlib
from dataclasses import dataclass

from raykiln.kinds.llm.base import NOTE_FILE, auto, require_export, require_weights
from raykiln.kinds.llm.hf.config import own_shape
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE
from raykiln.kinds.llm.hf.screening import (
    NOTHING,
    Allowed,
    download_description,
    download_weights,
    has_safetensors,
    weight_files,
)
from raykiln.kinds.llm.model.shape import SHAPE_FILE, Shape
from raykiln.runs.folder import RunFolder
from raykiln.runs.references import is_hub_id, run_in
from raykiln.runs.trained import WEIGHTS_FILE, described_model, model_folder, require_whole, run_with_model
from raykiln.spec.files import blaming
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store, open_store

DESCRIPTION = "transformers"
"""Among a run's model files, the folder with the config and the tokenizer of a model that `transformers` computes."""


def blaming_init_from() -> contextlib.AbstractContextManager[None]:
    return blaming("model.init_from", but=("optimizer.", "lora."))


@dataclass(frozen=True)
class Origin:
    shape: Shape | None
    """None unless our own model can read and compute it as it is."""
    files: Store
    """Where its tokenizer is, and for Hugging Face's format its weights."""
    run: RunFolder | None = None
    allowed: Allowed = NOTHING

    @classmethod
    def at(cls, location: str, allowed: Allowed = NOTHING) -> "Origin":
        """`location` is as `locate_model` gives it. A hub model is downloaded."""
        store = _download(location, allowed) if is_hub_id(location) else open_store(location)
        if store.exists(CONFIG_FILE):
            shape = own_shape(store)
            weight_files(store, allowed)
            return cls(shape if has_safetensors(store) else None, store, allowed=allowed)
        if (run := run_in(store)) is None:
            require_export(store)
            return cls(None, store, allowed=allowed)
        record = (run := run_with_model(run)).record()
        require_weights(f"Run {record.id}", record.kind)
        if (files := require_whole(model_folder(run), besides=[WEIGHTS_FILE])).exists(CONFIG_FILE):
            return cls.at(str(require_whole(files)), allowed)  # As the registry keeps it.
        if files.exists(f"{DESCRIPTION}/{CONFIG_FILE}") or record.kind != "llm.pretrain":
            return cls(None, files, run, allowed)
        return cls(described_model(run, SHAPE_FILE, lambda values: Shape(**values)), files, run)

    @property
    def is_adapter(self) -> bool:
        return self.run is None and self.files.exists(NOTE_FILE) and not self.files.exists(CONFIG_FILE)

    def description(self) -> Store | None:
        """The folder that has its config.json, if it has one yet."""
        return next((each for each in (self.files, self.files / DESCRIPTION) if each.exists(CONFIG_FILE)), None)


def _download(hub_id: str, allowed: Allowed) -> Store:
    folder = download_description(repo := HubRepo.at(hub_id, "model"), allowed)
    if own_shape(folder) is None:  # Before the large files.
        auto().load_config(folder, allowed, repo)
    download_weights(repo, folder, allowed)
    return folder
