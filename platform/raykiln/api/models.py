"""A run's trained model: in this process, in a folder of its own, or in MLflow's registry."""

import contextlib
import functools
import hashlib
import json
import os
import pkgutil
import re
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykiln.api.jobs import log_notice
from raykiln.api.runs import Run, open_run
from raykiln.client.submission import Notify
from raykiln.driver.registered import fetch_registered
from raykiln.errors import InputError, ServiceError
from raykiln.plugins.interface import Served, load_kind
from raykiln.plugins.models import Source, checked_files, copy_model, modules_of
from raykiln.plugins.options import choose, fields_of
from raykiln.plugins.serving import serve
from raykiln.runs.folder import CODE_FILE, RECORD_FILE, RunFolder
from raykiln.runs.lookup import PathLike
from raykiln.runs.references import is_registered
from raykiln.runs.trained import LABEL_FILE, model_folder, read_checksums, step_words, steps_of, write_label
from raykiln.storage.home import home
from raykiln.storage.store import Store, open_store
from raykiln.tracking.links import without_password

if TYPE_CHECKING:
    from raykiln.tracking.registry import Model


def find_model(model: Run | PathLike, storage: PathLike | None = None, notify: Notify = log_notice) -> Source:
    if not isinstance(model, Run):
        if is_registered(text := os.fspath(model)):
            return Source.of_run(fetch_registered(text, Store(home() / "cache"), notify)[1])
        # Of a run in the storage and a folder of the same name here, only an export comes first.
        folder = open_store(text or ".")
        if text and not folder.exists(RECORD_FILE) and (source := Source.in_folder(folder)):
            return source
    try:
        run = open_run(model, storage=storage)
    except InputError as error:
        if isinstance(model, Run) or not os.path.exists(model) or os.path.exists(Path(model, RECORD_FILE)):
            raise
        raise InputError(f"{model} is no export, as it has no {LABEL_FILE}. {error}") from None
    return Source.of_run(run.folder)


def load_model(run: Run | PathLike, *, storage: PathLike | None = None) -> Any:
    """The trained model of a run, an export or `models:/NAME@alias`, in the form that its kind documents."""
    return find_model(run, storage).load()


def export(run: Run | PathLike, folder: PathLike, *, storage: PathLike | None = None, **keys: Any) -> Path:
    """Write the model of a run, or a registered one, into a new or empty folder, which needs the run no longer.

    `keys` are the kind's own, such as `adapter=True`.
    """
    if "://" in os.fspath(folder):
        raise InputError("An export goes into a folder on this machine. Name one, and upload it afterwards.")
    source, target = find_model(run, storage), Path(os.path.realpath(os.path.expanduser(folder)))
    kind, place = source.kind, source.place
    if not isinstance(place, RunFolder):
        raise InputError(f"{place} is an export already. Copy the folder.")
    if not (kind.export or kind.model):
        raise InputError(f"Runs of kind {kind.name} have no export. Their files are in {place.artifacts}.")
    write = pkgutil.resolve_name(kind.export) if kind.export else None
    [options] = choose(keys, [fields_of(functools.partial(write, place)) if write else {}])
    with _filling(target) as partial:
        if write:
            checked_files(kind, place)
            write(place, partial, **options)
        else:
            source.load().save(partial)
        if code := modules_of(place):
            partial.write(CODE_FILE, code)
        write_label(partial, {**source.origin(), "result": place.record().result})
    return target


@contextlib.contextmanager
def _filling(target: Path) -> Iterator[Store]:
    """A scratch folder, whose files are in `target` when the block ends, or nowhere if it fails."""
    # A folder that is there stays itself: a shell may be in it, and it may be a mount or have its own permissions.
    in_place, name = os.path.lexists(target), f".raykiln-{secrets.token_hex(6)}"
    partial = Store((target if in_place else target.parent) / name)
    missing = [each for each in target.parents if not os.path.lexists(each)]
    moved: list[str] = []
    try:
        _require_empty(target, name)
        partial.root.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{target} cannot be written to: {error.strerror}. Name another folder.") from None
    try:
        yield partial
        _require_empty(target, name)
        if in_place:
            # The label goes last, as it makes the folder an export.
            for each in sorted(os.listdir(partial.root), key=LABEL_FILE.__eq__):
                partial.path(each).rename(target / each)
                moved.append(each)
        else:
            partial.root.rename(target)
        moved, missing = [], []
    finally:
        partial.parent.remove(name)
        for each in moved:
            Store(target).remove(each)
        with contextlib.suppress(OSError):
            for parent in missing:
                parent.rmdir()


def _require_empty(target: Path, besides: str) -> None:
    if os.path.lexists(target) and not target.is_dir():
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")
    if target.is_dir() and (held := sorted(set(os.listdir(target)) - {besides})):
        raise InputError(f"{target} exists and is not an empty folder: it holds {held[0]}. Name a new one.")


def register(
    run: Run | PathLike,
    name: str,
    *,
    aliases: Sequence[str] = (),
    storage: PathLike | None = None,
    notify: Notify = log_notice,
) -> dict[str, Any]:
    """Add the run's model to the model `name`, unless a version holds it already. The embedded MLflow stays up."""
    aliases = [aliases] if isinstance(aliases, str) else list(aliases)
    if not re.fullmatch(r"\w[\w\-. ]{0,199}", name):
        raise InputError(f"{name!r} cannot name a model. Use letters, digits, spaces and _ - .")
    for alias in aliases:
        if not re.fullmatch(r"[\w\-]{1,200}", alias, re.ASCII) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
            raise InputError(f"{alias!r} cannot be an alias. Use letters, digits, _ and -, and not latest or v1.")
    opened = open_run(run, storage=storage).with_model()
    kind = load_kind(opened.record.entry)
    if not (kind.serve or kind.model):
        raise InputError(f"Runs of kind {kind.name} have no model to register.")
    if opened.status != "succeeded":
        state = f"Run {opened.id} is {opened.status} at {step_words(**steps_of(opened.folder))}"
        raise InputError(f"{state}, and only a finished model is registered. Let it finish, or export it as it is.")
    served = serve(kind, loaded := load_model(opened))

    # These import MLflow.
    from raykiln.tracking.registry import add_version, tracked_id
    from raykiln.tracking.server import Fault, Server

    try:
        with opened.tracking(keep=True, notify=notify) as uri:
            run_id = tracked_id(server := Server.of(opened.folder, uri), opened.folder, notify)
        opened.refresh()
        with tempfile.TemporaryDirectory(prefix="raykiln-register-") as scratch:
            version, new = add_version(server, run_id, name, aliases, _model(opened, loaded, served, Path(scratch)))
    except Fault as fault:
        places = dict.fromkeys(without_password(uri) for uri in (server.uri, server.registry_uri) if uri)
        cause = fault.advising("Check that it is up, and register again.")
        raise ServiceError(f"MLflow at {' and '.join(places)} did not take the model: {cause}") from None
    return {
        "name": name,
        "version": version,
        "new": new,
        "aliases": aliases,
        "uri": f"models:/{name}@{aliases[0]}" if aliases else f"models:/{name}/{version}",
        "run": opened.id,
        **steps_of(opened.folder),
        "tracking_uri": without_password(server.uri),
        "registry_uri": without_password(server.registry_uri or server.uri),
        "workspace": server.workspace,
    }


def _model(run: Run, loaded: Any, served: Served, scratch: Path) -> "Model":
    from raykiln.api.model_packages import packages_of
    from raykiln.tracking.registry import Model

    copy_model(run.folder, copy := RunFolder(Store(scratch / "run")), loaded)
    output = None if served.example is None else served.predict(served.example, **served.params)
    packages = packages_of(run.folder, served.extra, scratch)
    step = steps_of(run.folder)["step"]
    contents = [read_checksums(model_folder(copy)), run.record.code_digest, [each.name for each in packages.wheels]]
    return Model(
        digest=hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest(),
        example=(served.example, output, served.params),
        script=Path(__file__).with_name("registered_model.py"),
        artifacts={"run": str(copy.store)},
        wheels=packages.wheels,
        pins=packages.pins,
        tags={"raykiln.run_id": run.id, "raykiln.kind": run.kind} | ({"raykiln.step": str(step)} if step else {}),
    )
