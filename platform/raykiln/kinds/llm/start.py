"""The model that `model.init_from` names, in the cache, where every worker can read it."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace

from raykiln.kinds.llm.hf.conventions import TOKENIZER_FILE, Conventions
from raykiln.kinds.llm.hf.tokenizer import read_tokenizer
from raykiln.kinds.llm.model.shape import SHAPE_FILE, Shape
from raykiln.kinds.llm.origin import Origin, blaming_init_from
from raykiln.runs.references import is_hub_id
from raykiln.runs.trained import pinned, require_checkpoint, require_whole_export
from raykiln.storage.cache import cached
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store


@dataclass(frozen=True)
class Start:
    shape: Shape
    store: Store
    conventions: Conventions


def prepare_start(location: str, cache: Store) -> Start:
    with blaming_init_from():
        if is_hub_id(location):
            return _from_the_hub(HubRepo.at(location, "model"), cache)
        origin = _checked(Origin.at(location))
        names = [name for name in origin.files.names() if name.endswith((".safetensors", TOKENIZER_FILE))]
        digests = {name: origin.files.digest(name) for name in names}
        if origin.run and not any(name.endswith(".safetensors") for name in names):
            digests |= require_checkpoint(origin.run).files
        conventions = Conventions.read(origin.files)
        key = hashlib.sha256(json.dumps([asdict(origin.shape), asdict(conventions), digests]).encode()).hexdigest()[:32]
        return Start(origin.shape, cached(cache / "models", key, lambda store: _convert(origin, store)), conventions)


def _from_the_hub(repo: HubRepo, cache: Store) -> Start:
    """A commit never changes, so the cache's copy is found without the hub."""

    def build(store: Store) -> None:
        _convert(origin := _checked(Origin.at(str(repo))), store)
        store.write_json(SHAPE_FILE, asdict(origin.shape))
        Conventions.read(origin.files).write(store)

    store = cached(cache / "models", repo.cache_key, build)
    return Start(Shape(**store.read_json(SHAPE_FILE)), store, Conventions.read(store))


def _convert(origin: Origin, store: Store) -> None:
    from raykiln.engines.gradient.trained import copy_weights, write_weights  # They import torch.
    from raykiln.kinds.llm.hf.folder import SavedModel

    if origin.run:
        copy_weights(origin.run, store)
    else:
        saved = SavedModel(origin.files, origin.shape)
        write_weights(store, saved.outline, saved.in_turn)
    if tokenizer := read_tokenizer(origin.files, Conventions.read(origin.files)):
        store.write(TOKENIZER_FILE, tokenizer.to_str().encode())


def _checked(origin: Origin) -> Origin:
    """With its weights checked too, and an unfinished run held at one step."""
    if origin.run is None:
        require_whole_export(origin.files)
        return origin
    from raykiln.engines.gradient.trained import whole_model  # It imports torch.

    whole_model(origin.run)
    return replace(origin, run=pinned(origin.run))
