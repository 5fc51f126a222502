"""A run goes on with the user's modules as they were when it began, unless it is told to take the new ones."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from raykiln.checks.inputs import differences, some_of
from raykiln.errors import InputError
from raykiln.runs.folder import CODE_FILE, RunFolder
from raykiln.runs.lookup import name_in_commands, open_storage
from raykiln.runs.record import Record
from raykiln.runs.stored_code import code_digest, is_intact, top_names, unzip, zip_files
from raykiln.terminal import command

logger = logging.getLogger(__name__)


def updated(stored: bytes | None, today: bytes | None) -> bytes | None:
    """Today's modules, and those of the stored ones that this machine lacks."""
    files = _updated(unzip(stored), unzip(today))
    return zip_files(files) if files else None


def code_changes(stored: bytes | None, today: bytes | None) -> list[str]:
    """In words. A module that was never stored, while all the others are the same, is no change."""
    before, after = unzip(stored), _updated(unzip(stored), unzip(today))
    known = top_names(before)
    same = before == {name: content for name, content in after.items() if name.partition("/")[0] in known}
    return [] if same else differences(before, after)


@dataclass(frozen=True)
class ResumedCode:
    code: bytes | None
    taken: list[str] = field(default_factory=list)
    """How it differs from the code that the run had."""
    warning: str | None = None

    def noted_in(self, record: Record) -> Record:
        return record.but(code_digest=code_digest(self.code)).with_attempt(new_code=self.taken, warning=self.warning)


def code_to_resume(
    folder: RunFolder, record: Record, stored: bytes | None, today: bytes | None, *, new: bool
) -> ResumedCode:
    with_new = command("resume", name_in_commands(folder, record, open_storage()), "--new-code")
    if not is_intact(stored, record):
        if today and code_digest(today) == record.code_digest:
            return ResumedCode(today)
        if today and new:
            return ResumedCode(today, ["the stored code was damaged"])
        advice = f"Restore it from a copy, or go on with the modules as they are now: `{with_new}`."
        raise InputError(f"{folder.control / CODE_FILE}, which holds the run's code, is damaged or gone. {advice}")
    if (changes := code_changes(stored, today)) and not new:
        warning = (
            f"Your code has changed since the run stored it: {some_of(changes)}. The run goes on with the stored "
            f"code. To take the new code, stop it and run `{with_new}`."
        )
        logger.warning("%s", warning)
        return ResumedCode(stored, warning=warning)
    return ResumedCode(updated(stored, today), changes)


def _updated(stored: Mapping[str, bytes], today: Mapping[str, bytes]) -> dict[str, bytes]:
    here = top_names(today)
    return {name: content for name, content in stored.items() if name.partition("/")[0] not in here} | dict(today)
