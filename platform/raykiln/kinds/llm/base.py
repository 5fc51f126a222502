"""The model that a job builds on, as one Hugging Face folder in the cache. Importing this imports nothing heavy."""

import hashlib
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE, Conventions
from raykiln.kinds.llm.hf.screening import (
    Allowed,
    Trust,
    description_files,
    download_description,
    download_weights,
    has_safetensors,
    read_config,
    require_transformers,
    weight_files,
)
from raykiln.kinds.llm.model.shape import AnyShape
from raykiln.kinds.llm.optim.settings import BlockNames
from raykiln.runs.folder import RunFolder
from raykiln.runs.references import ModelRef, is_hub_id, is_ready, is_registered, run_at
from raykiln.runs.trained import (
    LABEL_FILE,
    Pinned,
    model_folder,
    pinned,
    read_checksums,
    read_description,
    read_label,
    require_whole_export,
    run_with_model,
)
from raykiln.spec.files import blaming
from raykiln.spec.job import Job
from raykiln.storage.cache import cached
from raykiln.storage.home import home
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store, open_store, remembered_digest

if TYPE_CHECKING:
    from raykiln.kinds.llm.hf.coder import Coder

NOTE_FILE, _CARRIED = "base.json", "base"
_KINDS_WITH_WEIGHTS = ("llm.pretrain", "llm.finetune")
_UNLIMITED_CONTEXT = 1 << 20


class BaseJob(Trust, Job):
    """A job that leaves its model's weights as they are."""

    CARRY_MODEL = "raykiln.kinds.llm.base:carried_base"

    base: ModelRef
    """The model: a hub id, a Hugging Face folder, a run or models:/NAME@alias."""

    def local_files(self) -> dict[str, list[Path]]:
        return self.with_trusted_files(super().local_files(), self.base)


def auto() -> Any:
    """The module that imports `transformers`, which takes seconds and is an extra."""
    require_transformers("This model")
    return pkgutil.resolve_name("raykiln.kinds.llm.hf.auto")


def any_shape(folder: Store, allowed: Allowed, blocks: BlockNames, lora: Any = None) -> AnyShape:
    """Of the folder's model, as it would be trained."""
    require_transformers("This model")
    return pkgutil.resolve_name("raykiln.kinds.llm.assembly:Assembly")(folder, allowed, blocks, lora).model.shape


@dataclass(frozen=True)
class Base:
    location: str
    """Where it can be fetched again."""
    digest: str
    files: Store
    allowed: Allowed

    def local_files(self) -> Store:
        return on_this_machine(self.files)

    def network(self, **options: Any) -> Any:
        """The model of `transformers`, on the CPU and frozen. It is in fp32 unless `dtype` says otherwise."""
        return auto().load_network(self.local_files(), Allowed(self.allowed.code), **options).requires_grad_(False)

    def config(self) -> Any:
        """That of its text decoder."""
        return auto().load_config(on_this_machine(self.files, weights=False), self.allowed).get_text_config()

    @property
    def context(self) -> int:
        return context_of(self.config())

    def coder(self) -> "Coder":
        return pkgutil.resolve_name("raykiln.kinds.llm.hf.coder:Coder").read(self.files, self.location)

    def as_named_in(self, run: RunFolder) -> "Base":
        """With the place that the user gave, which outlives a staged copy."""
        named = [each.model for each in run.record().inputs if not is_registered(each.model)]
        return replace(self, location=named[0]) if named else self

    def write(self, folder: Store, *, with_files: bool = False) -> None:
        """A note that names it. `with_files` is for a folder that travels: it carries any base but the hub's."""
        carried = with_files and not is_hub_id(self.location)
        note = {"location": _CARRIED if carried else self.location, "digest": self.digest}
        note |= {} if with_files else {"cache": str(self.files.parent)}
        folder.write_json(
            NOTE_FILE, note | {"carried": carried, "code": self.allowed.code, "pickle": self.allowed.pickle}
        )
        if carried:
            (folder / _CARRIED).copy_from(self.files, [each for each in self.files.files() if each[0] != "."])

    @classmethod
    def read(cls, folder: Store) -> "Base":
        def parse(note: Any) -> tuple[str, str, bool, str | None, Allowed]:
            return (
                note["location"],
                note["digest"],
                note["carried"],
                note.get("cache"),
                Allowed(note["code"], note["pickle"]),
            )

        location, digest, carried, cache, allowed = read_description(folder, NOTE_FILE, parse)
        if carried:
            return cls(str(folder / _CARRIED), digest, folder / _CARRIED, allowed)

        def fetch_again(store: Store) -> None:
            advice = "Put that back. An export or a registered model does not need it there."
            try:
                found, build = _found(location, allowed)
            except InputError as error:
                raise InputError(f"The model is built on {location}, which cannot be read. {advice} {error}") from None
            if found != digest:
                raise InputError(f"The model is built on an earlier state of {location}. {advice}")
            build(store)

        kept = open_store(cache) if cache else None
        if kept is None or not (kept.exists(digest) or kept.exists(f"{digest}.json")):
            kept = Store(home() / "cache/models")
        return cls(location, digest, cached(kept, digest, fetch_again), allowed)


def carried_base(folder: Store) -> dict[str, Store | bytes]:
    """For an archive: a note that names no place on this machine, and the files of any base but the hub's."""
    note = folder.read_json(NOTE_FILE)
    if not note or note["carried"]:
        return {}
    note.pop("cache", None)
    if is_hub_id(note["location"]):
        return {NOTE_FILE: json.dumps(note).encode()}
    files = Base.read(folder).files
    carried: dict[str, Store | bytes] = {f"{_CARRIED}/{each}": files / each for each in files.files() if each[0] != "."}
    return carried | {NOTE_FILE: json.dumps(note | {"location": _CARRIED, "carried": True}).encode()}


def context_of(config: Any) -> int:
    """A recurrent model, or one with ALiBi, has no limit of its own."""
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len", "context_length"))
    return next((each for each in limits if isinstance(each, int) and each > 0), _UNLIMITED_CONTEXT)


def on_this_machine(files: Store, *, weights: bool = True) -> Store:
    """`transformers` reads only local folders."""
    if not files.remote:
        return files
    endings = () if weights else (".safetensors", ".bin", ".index.json")
    versions = {name: files.version(name) for name in files.files() if name[0] != "." and not name.endswith(endings)}
    key = _digest(str(files), versions)
    return cached(Store(home() / "cache/models"), key, lambda store: store.copy_from(files, versions))


def check_base(job: BaseJob) -> dict[str, Any]:
    require_transformers(job.kind)
    with blaming("base"):
        return {"base": describe(job.base, job.allowed(""))}


def describe(location: str, allowed: Allowed) -> str:
    """For a quick check: it refuses what a folder's names and its config show to be wrong."""
    if not is_ready(location):
        return f"{location}, " + ("once that run has finished" if run_at(location) else "which `check --deep` fetches")
    if run := run_at(location):
        require_weights(f"Run {run.record().id}", run.record().kind)
    elif (folder := open_store(location)).exists(CONFIG_FILE):
        config = read_config(folder)
        if config.get("auto_map"):
            auto().load_config(on_this_machine(folder, weights=False), allowed)
        weight_files(folder, allowed)
        return f"{location}, of type {config['model_type']}"
    else:
        require_export(folder)
    return location


def prepare_base(job: BaseJob, cache: Store) -> Base:
    with blaming("base"):
        return base_at(job.base, job.allowed(""), cache)


def base_at(location: str, allowed: Allowed, cache: Store) -> Base:
    """`location` is a model reference as a preflight gets it."""
    if is_hub_id(location):
        location = str(HubRepo.at(location, "model"))
    digest, build = _found(location, allowed)
    return Base(location, digest, cached(cache / "models", digest, build), allowed)


def _found(location: str, allowed: Allowed) -> tuple[str, Callable[[Store], None]]:
    """Its digest, and what fills the cache's folder."""
    if is_hub_id(location):
        repo = HubRepo.at(location, "model")

        def download(store: Store) -> None:
            auto().load_config(folder := download_description(repo, allowed), allowed, repo)  # Before the large files.
            download_weights(repo, folder, allowed)
            _take(folder, allowed, store)

        return _digest(repo.cache_key, allowed.code, allowed.pickle), download
    if (run := run_at(location)) or not (folder := open_store(location)).exists(CONFIG_FILE):
        return _trained_here(run or folder, allowed)
    require_whole_export(folder)
    read_config(folder)
    names = [*description_files(folder, allowed), *weight_files(folder, allowed)]
    digest = _digest({name: _file_digest(folder, name) for name in names}, allowed.code)
    return digest, lambda store: _take(on_this_machine(folder), allowed, store)


def _trained_here(place: RunFolder | Store, allowed: Allowed) -> tuple[str, Callable[[Store], None]]:
    """A run, or an adapter's export."""
    if isinstance(place, RunFolder):
        place = pinned(run_with_model(place))
        require_weights(f"Run {place.record().id}", place.record().kind)
        files = model_folder(place)
        sums = read_checksums(files) or {name: files.digest(name) for name in files.files()}
        contents: Any = [sums, place.checkpoint.files if isinstance(place, Pinned) else None]
    else:
        files, contents = place, require_export(place).get("checksums")
    if Allowed.as_stored(files).code and not allowed.code:
        raise allowed.refusing_code(files)

    def build(store: Store) -> None:
        source = pkgutil.resolve_name("raykiln.plugins.models:Source")
        (source.of_run(place) if isinstance(place, RunFolder) else source.in_folder(place)).load().save(store)

    return _digest(contents), build


def require_export(folder: Store) -> dict[str, Any]:
    if not folder.exists(LABEL_FILE):
        raise InputError(f"{folder} has no {CONFIG_FILE}, and is no run. Give a model's folder, a run or a hub id.")
    require_weights(f"The export {folder}", (label := read_label(folder))["kind"])
    return label


def require_weights(subject: str, kind: str) -> None:
    if kind not in _KINDS_WITH_WEIGHTS:
        raise InputError(f"{subject} is of kind {kind}. Give one of kind {' or '.join(_KINDS_WITH_WEIGHTS)}.")


def _take(folder: Store, allowed: Allowed, store: Store) -> None:
    """What is taken holds no pickle, and no code unless it is trusted."""
    library = auto()
    library.load_config(folder, allowed)
    Conventions.read(folder)
    description = library.description_of(folder, allowed)
    if not has_safetensors(folder):
        library.save_network(library.load_network(folder, allowed, "auto"), description, store)
        return
    for name, content in description.items():
        store.write(name, content)
    for name in weight_files(folder, allowed):
        # The hub's files are links to blobs that never change. A user's may be written over.
        blob = folder.path(name).resolve()
        if folder.path(name).is_symlink() and blob.parent.name == "blobs":
            store.copy_from(Store(blob.parent), [blob.name], link=True)
            store.path(blob.name).rename(store.path(name))
        else:
            store.copy_from(folder, [name])


def _file_digest(folder: Store, name: str) -> str:
    return folder.digest(name) if folder.remote else remembered_digest(folder.path(name))


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(["base", values], sort_keys=True).encode()).hexdigest()[:32]
