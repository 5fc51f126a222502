"""Find a trained model: a run, a Hugging Face folder, or a hub id. This imports nothing heavy."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.config import read_shape
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE, HUB_FILES, INDEX_FILE, convention_files
from raykiln.kinds.llm.hf.hub import HUB_ID, HubRepo
from raykiln.kinds.llm.model.shape import SHAPE_FILE, Shape
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.lookup import PathLike, find_run, open_storage
from raykiln.runs.trained import (
    WEIGHTS_FILE,
    damaged_files,
    described_model,
    model_folder,
    require_checkpoint,
    require_whole_export,
    run_with_model,
)
from raykiln.spec.values import absolute_path
from raykiln.storage.store import Store, open_store


def locate_model(text: str, storage: PathLike | None = None) -> str:
    """A folder's full path or address if `text` names one or a run, and else the hub id that it must be."""
    if "://" in text:
        return str(open_store(text))
    path = absolute_path(text)
    if any(os.path.exists(path / name) for name in (CONFIG_FILE, RECORD_FILE)):
        return str(path)
    with contextlib.suppress(InputError):
        if not os.path.isabs(text):
            return str(find_run(text, open_storage(storage)).store)
    return text if HUB_ID.fullmatch(text) and not os.path.isdir(path) else str(path)


def is_hub_id(location: str) -> bool:
    return "://" not in location and not os.path.isabs(location)


@contextlib.contextmanager
def blaming_init_from() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError.at("model.init_from", str(error)) from None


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


def files_of_model(folder: str) -> list[Path]:
    """What it takes to open the model in this folder on another machine, which could not rebuild damaged weights."""
    origin = Origin.at(folder)
    if origin.run is None:
        require_whole_export(origin.files)
    elif damaged_files(origin.files):
        advice = f"`raykiln llm generate {origin.run.store}` rebuilds it from the last checkpoint."
        raise InputError(f"{origin.files / WEIGHTS_FILE} is damaged or gone. {advice}")
    ends = (".safetensors", ".json")
    names = {name for name in origin.files.names() if name.endswith(ends)} | set(convention_files(origin.files))
    files = [origin.files.path(name) for name in sorted(names)]
    if origin.run:
        files += [Path(folder, RECORD_FILE), origin.run.store.path(RECORD_FILE)]
        if not any(file.suffix == ".safetensors" for file in files):
            files += map((store := require_checkpoint(origin.run).store).path, store.files())
    return files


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
