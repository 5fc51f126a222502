"""What a script's report shows besides its result and its curves."""

import shlex
from collections.abc import Mapping
from typing import Any

from raykiln.errors import suggest
from raykiln.kinds.script.kind import shown_words
from raykiln.kinds.script.node import LEFT_BEHIND
from raykiln.kinds.script.settings import ScriptJob
from raykiln.reports.parts import Excerpt, Part, Report, Table
from raykiln.runs.folder import RunFolder
from raykiln.spec.secrets import without_secrets
from raykiln.spec.validation import validate

_MOST_FILES = 50


def report(folder: RunFolder, result: Mapping[str, Any]) -> Report:
    job = validate(folder.job_document(), ScriptJob)
    parts: list[Part] = [Excerpt("Command", without_secrets(shlex.join(shown_words(job))))]
    if outputs := folder.outputs.files():
        parts.append(_files("Outputs", outputs, f"They are in {folder.outputs}."))
    if left := (folder.store / LEFT_BEHIND).files():
        parts.append(_files("Written beside the code", left, f"They are in {folder.store / LEFT_BEHIND}."))
    warnings = [f"The last value of {name} is not finite." for name, value in result.items() if value is None]
    if job.objective and (name := job.objective.metric.replace("/", "_")) not in result:
        warnings.append(f"The script never logged its objective, {job.objective.metric}. {suggest(name, result)}")
    if not result:
        return Report("The script succeeded, and logged no number. `raykiln.log` gives it curves.", parts, warnings)
    assumption = "The figures are the script's own. Raykiln has not checked how they were measured, or on which data."
    return Report("Each result is the last value that the script logged by that name.", parts, warnings, [assumption])


def _files(title: str, sizes: Mapping[str, int], caption: str) -> Table:
    rows = [{"file": name, "bytes": size} for name, size in list(sizes.items())[:_MOST_FILES]]
    return Table(title, rows, f"The first {len(rows)} of {len(sizes):,}. " * (len(sizes) > len(rows)) + caption)
