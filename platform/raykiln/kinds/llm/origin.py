"""Find a trained model: a run, a Hugging Face folder, or a hub id. This imports nothing heavy."""

import contextlib
from dataclasses import dataclass

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.config import read_shape
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE, HUB_FILES, INDEX_FILE
from raykiln.kinds.llm.model.shape import SHAPE_FILE, Shape
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.references import is_hub_id
from raykiln.runs.trained import WEIGHTS_FILE, described_model, model_folder, run_with_model
from raykiln.spec.files import blaming
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store, open_store


def blaming_init_from() -> contextlib.AbstractContextManager[None]:
    return blaming("model.init_from")


@dataclass(frozen=True)
class Origin:
    shape: Shape
    files: Store
    """Where its tokenizer is, and for Hugging Face's format its weights."""
    run: RunFolder | None = None

    @classmethod
    def at(cls, location: str) -> "Origin":
        """`location` is as `locate_model` gives it. A hub model is downloaded."""
        store = _download(location) if is_hub_id(location) else open_store(location)
        if store.exists(CONFIG_FILE):
            return cls(read_shape(store), store)
        if not store.exists(RECORD_FILE):
            raise InputError(f"{store} has no {CONFIG_FILE}, and is no run. Give a model's folder, a run or a hub id.")
        run = run_with_model(RunFolder(store))
        if not (record := run.record()).kind.startswith("llm."):
            raise InputError(f"Run {record.id} is of kind {record.kind}. Give a run whose kind starts with llm.")
        return cls(described_model(run, SHAPE_FILE, lambda values: Shape(**values)), model_folder(run), run)


def _download(hub_id: str) -> Store:
    repo = HubRepo.at(hub_id, "model")
    read_shape(folder := repo.require(CONFIG_FILE, "Give a model for `transformers`."))  # Before the large files.
    repo.fetch("tokenizer.json")
    for name in HUB_FILES:
        repo.fetch_extra(name)
    if not repo.fetch_extra(WEIGHTS_FILE):
        repo.require(INDEX_FILE, f"It has no {WEIGHTS_FILE} either. Give a model in safetensors.")
        for name in folder.read_as(INDEX_FILE, lambda index: sorted(set(index["weight_map"].values()))) or ():
            repo.require(name, "Its index names that file. Give another revision.")
    return folder
