"""The model that pretraining starts from, in the cache, where every worker can read it."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace

from raykiln.kinds.llm.base import any_shape, base_at
from raykiln.kinds.llm.hf.conventions import TOKENIZER_FILE, Conventions
from raykiln.kinds.llm.hf.screening import NOTHING, Allowed
from raykiln.kinds.llm.hf.tokenizer import read_tokenizer
from raykiln.kinds.llm.model.shape import SHAPE_FILE, Shape
from raykiln.kinds.llm.optim.settings import BlockNames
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
    """With an `AnyShape` it is a Hugging Face folder. It has no weights if the model is new."""
    conventions: Conventions


def prepare_start(
    location: str,
    cache: Store,
    allowed: Allowed = NOTHING,
    blocks: BlockNames = BlockNames(),  # noqa: B008
) -> Start:
    with blaming_init_from():
        if is_hub_id(location):
            start = _from_the_hub(HubRepo.at(location, "model"), cache, allowed)
        else:
            start = _own(Origin.at(location, allowed), cache)
        if start:
            return start
        base = base_at(location, allowed, cache)
        if start := _own(Origin.at(str(base.files), allowed), cache):
            return start
        return Start(any_shape(base.local_files(), allowed, blocks), base.files, Conventions.read(base.files))


def _own(origin: Origin, cache: Store) -> Start | None:
    if (shape := origin.shape) is None:
        return None
    origin = _checked(origin)
    names = [name for name in origin.files.names() if name.endswith((".safetensors", TOKENIZER_FILE))]
    digests = {name: origin.files.digest(name) for name in names}
    if origin.run and not any(name.endswith(".safetensors") for name in names):
        digests |= require_checkpoint(origin.run).files
    conventions = Conventions.read(origin.files)
    key = hashlib.sha256(json.dumps([asdict(shape), asdict(conventions), digests]).encode()).hexdigest()[:32]
    return Start(shape, cached(cache / "models", key, lambda store: _convert(origin, shape, store)), conventions)


def _from_the_hub(repo: HubRepo, cache: Store, allowed: Allowed) -> Start | None:
    """A commit never changes, so the cache's copy is found without the hub."""

    def build(store: Store) -> None:
        origin = Origin.at(str(repo), allowed)
        store.write_json(SHAPE_FILE, origin.shape and asdict(origin.shape))
        if origin.shape:
            _convert(origin, origin.shape, store)
            Conventions.read(origin.files).write(store)

    sizes = (store := cached(cache / "models", repo.cache_key, build)).read_json(SHAPE_FILE)
    return Start(Shape(**sizes), store, Conventions.read(store)) if sizes else None


def _convert(origin: Origin, shape: Shape, store: Store) -> None:
    from raykiln.engines.gradient.trained import copy_weights, write_weights  # They import torch.
    from raykiln.kinds.llm.hf.folder import SavedModel

    if origin.run:
        copy_weights(origin.run, store)
    else:
        saved = SavedModel(origin.files, shape)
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
