"""Where a trained model is, in a run or an export, and whether it is still the one that the run saved."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.checkpoints import FINISHED, Checkpoint
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.record import FORMAT
from raykiln.storage.store import Store, T

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
CHECKSUMS_FILE = "checksums.json"
"""Beside the model's files, so that it goes wherever they are copied."""
LABEL_FILE = "raykiln.json"
BEST_STEP = "best_step"
"""The result that says which step's model a run kept."""


def model_folder(run: RunFolder) -> Store:
    return run.artifacts / "model"


def seal_model(run: RunFolder, *, besides: Collection[str] = ()) -> None:
    """Record the SHA-256 of the model's files, if the run has any."""
    folder = model_folder(run)
    if names := [name for name in folder.files() if name != CHECKSUMS_FILE and name not in besides]:
        write_checksums(folder, {name: folder.digest(name) for name in names})


def write_checksums(folder: Store, checksums: Mapping[str, str]) -> None:
    folder.write_json(CHECKSUMS_FILE, dict(checksums))


def read_checksums(folder: Store) -> dict[str, str]:
    """Empty for a run that is older than the checksums."""
    try:
        return {**folder.read_json(CHECKSUMS_FILE)} if folder.exists(CHECKSUMS_FILE) else {}
    except (ValueError, TypeError):
        advice = "Restore it from a copy, or delete it to use the model's files unchecked."
        raise InputError(f"{folder / CHECKSUMS_FILE} is damaged. {advice}") from None


def damaged_files(folder: Store, *, besides: Collection[str] = ()) -> list[str]:
    """Those that are gone, or differ from their checksum."""
    checksums = {name: digest for name, digest in read_checksums(folder).items() if name not in besides}
    return [name for name, digest in checksums.items() if not folder.exists(name) or folder.digest(name) != digest]


def require_whole(folder: Store, *, besides: Collection[str] = ()) -> Store:
    if damaged := damaged_files(folder, besides=besides):
        raise damage(folder, damaged[0])
    return folder


def read_description(folder: Store, name: str, build: Callable[[Any], T]) -> T:
    """What `build` makes of a JSON file that a model cannot do without."""
    if (description := folder.read_as(name, build)) is None:
        raise damage(folder, name)
    return description


def damage(folder: Store, name: str, further: str = "") -> InputError:
    state = "is damaged: it is not the file that the run saved" if folder.exists(name) else "is gone"
    return InputError(f"{folder / name} {state}{further}. Restore {folder} from a copy, or run the job again.")


def described_model(run: RunFolder, name: str, build: Callable[[Any], T]) -> T:
    """As `read_description`, with a check of all the run's model files but the weights, which take long to read."""
    folder = require_whole(model_folder(run), besides=[WEIGHTS_FILE])
    if not (folder.exists(name) or has_finished(run) or run.checkpoints.ever_saved()):
        raise _no_checkpoint_yet(run)
    return read_description(folder, name, build)


def has_finished(run: RunFolder) -> bool:
    return run.store.exists(RECORD_FILE) and run.record().status == "succeeded"


def final_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The one that holds the final model, if it is whole: the best, or else that of the job's last step."""
    progress = run.progress()
    if progress and not has_finished(run):
        last: int | None = progress.total_steps
    else:
        last = progress.step if progress else run.checkpoints.last_step()
    kept = run.checkpoints.committed()
    final = (each for each in kept if each.state.get(FINISHED) or (last is not None and each.step >= last))
    return next(filter(None, map(run.checkpoints.model_as_of, final)), None)


def _model_so_far(run: RunFolder) -> Checkpoint | None:
    """The best checkpoint of an unfinished run. The newest whole one if it has none."""
    newest = run.checkpoints.newest_whole()
    return newest if newest is None or newest.is_model else run.checkpoints.model_as_of(newest) or newest


@dataclass(frozen=True)
class Pinned(RunFolder):
    checkpoint: Checkpoint


def pinned(run: RunFolder) -> RunFolder:
    """An unfinished run, held at one checkpoint so that all who read it get one step's model. It says which."""
    if isinstance(run, Pinned) or has_finished(run) or model_folder(run).exists(WEIGHTS_FILE):
        return run
    if (checkpoint := _model_so_far(run)) is None:
        return run
    held = Pinned(run.store, checkpoint)
    logger.warning("Run %s has not finished. This is its model of %s.", run.store.name, step_words(**steps_of(held)))
    return held


def steps_of(run: RunFolder) -> dict[str, int | None]:
    """The step of a finished or a pinned run's model, or else the one that the run has reached; and the job's last."""
    progress, result = run.progress(), run.record().result if has_finished(run) else None
    reached = (result or {}).get(BEST_STEP, progress.step if progress else None)
    step = run.checkpoint.step if isinstance(run, Pinned) else reached
    return {"step": step, "total_steps": progress.total_steps if progress else None}


def step_words(step: int | None, total_steps: int | None) -> str:
    return f"step {step or 0}" + (f" of {total_steps}" if total_steps else "")


def require_checkpoint(run: RunFolder) -> Checkpoint:
    """The one that stands in for the model. For a finished run, only that of the model's own step does."""
    if isinstance(run, Pinned):
        return run.checkpoint
    if has_finished(run):
        last = run.checkpoints.last_step()
        final = (each for each in run.checkpoints.committed() if last is not None and each.step >= last)
        if checkpoint := next(filter(None, map(run.checkpoints.model_as_of, final)), None):
            return checkpoint
        if last is None and (checkpoint := final_checkpoint(run)):
            return checkpoint
        lost = f"The model's checkpoint in {run.checkpoints.store} is damaged or gone"
        raise InputError(f"{lost}, and no other is the run's model. Restore it from a copy, or run the job again.")
    if checkpoint := _model_so_far(run):
        return checkpoint
    if run.checkpoints.ever_saved():
        lost = f"Every checkpoint in {run.checkpoints.store} is damaged or gone"
        raise InputError(f"{lost}. Restore one from a copy, or run the job again.")
    raise _no_checkpoint_yet(run)


def _no_checkpoint_yet(run: RunFolder) -> InputError:
    return InputError(f"Run {run.record().id} has no checkpoint yet. Wait for one, or stop the run to get one.")


def run_with_model(run: RunFolder) -> RunFolder:
    """This run, or a sweep's best trial."""
    sweep = run.record()
    if not sweep.sweep:
        return run
    if not sweep.result:
        raise InputError(f"Sweep {sweep.id} has no best run, as it is {run.state().status}. Name one of its trials.")
    best = run.beside(sweep.result["best"])
    if not best.store.exists(RECORD_FILE):
        raise InputError(f"The best run of sweep {sweep.id} is gone from {best.store}. Put it back, or name another.")
    # Of a sweep that was sent to another node, only the record is there.
    started_it = not run.control.names() or run.control.exists(f"children/{best.store.name}")
    if best.record().parent != sweep.id or not started_it:
        raise InputError(f"{best.store} is not a trial of sweep {sweep.id}, which names it as its best. Run it again.")
    return best


def write_label(folder: Store, facts: Mapping[str, Any]) -> None:
    """Call it once the other files are there."""
    files = {name: {"bytes": size, "sha256": folder.digest(name)} for name, size in folder.files().items()}
    folder.write_json(LABEL_FILE, {"format": FORMAT, **facts, "checksums": files})


def read_label(folder: Store) -> dict[str, Any]:
    try:
        label = folder.read_json(LABEL_FILE)
        newer, _ = label["format"] > FORMAT, label["kind"]
    except (InputError, KeyError, TypeError):
        raise _damaged_label(folder) from None
    if newer:
        raise InputError(f"{folder} has format version {label['format']}. Upgrade Raykiln to open it.")
    return dict(label)


def require_whole_export(folder: Store) -> None:
    """An export is its owner's to edit, so a file counts as damaged only if it has changed and kept its size."""
    if not folder.exists(LABEL_FILE):
        return
    try:
        recorded = read_label(folder).get("checksums", {})
        files = {name: (each["bytes"], each["sha256"]) for name, each in recorded.items()}
    except (AttributeError, KeyError, TypeError):
        raise _damaged_label(folder) from None
    sizes = folder.files()
    for name, (size, digest) in files.items():
        if sizes.get(name) == size and folder.digest(name) != digest:
            raise InputError(
                f"{folder / name} is damaged: it is not the file that was exported. Export the run again. "
                f"If you changed it yourself, remove it from `checksums` in {LABEL_FILE}."
            )


def _damaged_label(folder: Store) -> InputError:
    return InputError(f"{folder / LABEL_FILE} is damaged. Export the run again.")
