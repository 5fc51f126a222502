"""Refuse to go on from a checkpoint with other data than it was trained on."""

from collections.abc import Mapping

from raykiln.errors import InputError
from raykiln.kinds import Prepared
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record

INPUTS_FILE = "inputs.json"
_MOST_NAMED = 5


def require_same_inputs(folder: RunFolder, record: Record, prepared: Prepared) -> None:
    """And note them for the next time."""
    built_on = any(folder.checkpoints.committed()) or folder.control.exists("children")
    if record.data_fingerprint not in (None, prepared.fingerprint) and built_on:
        changes = _changes(folder.control.read_json(INPUTS_FILE) or prepared.parts, prepared.parts)
        more = f", and {len(changes) - _MOST_NAMED} more" * (len(changes) > _MOST_NAMED)
        detail = f": {', '.join(changes[:_MOST_NAMED])}{more}" if changes else ""
        since = f"run {record.forked_from.run} began" if record.forked_from else "the run began"
        raise InputError.at("data", f"has changed since {since}{detail}. Restore it, or start a new run.")
    folder.control.write_json(INPUTS_FILE, dict(prepared.parts))


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {'is new' if name not in before else 'is gone' if name not in after else 'differs'}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
