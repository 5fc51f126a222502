"""The label of an exported model: where the model is from, and the checksums of its files."""

from collections.abc import Mapping
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.record import FORMAT
from raykiln.storage.store import Store

LABEL_FILE = "raykiln.json"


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
