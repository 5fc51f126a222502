"""Links from a run's page in MLflow to the pages of the runs that it came from."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record
from raykiln.runs.references import run_at
from raykiln.tracking.links import run_page


def input_tags(record: Record, folder: RunFolder, job: Mapping[str, Any]) -> dict[str, str | None]:
    """To search by: each input's run, and its id in MLflow."""
    tags: dict[str, str | None] = {}
    for key, run, origin in _sources(record, folder, job):
        tags |= {f"raykiln.input.{key}": origin.id, f"raykiln.input.{key}.mlflow_run": run.mirror_state().run_id}
    return tags


def input_links(record: Record, folder: RunFolder, job: Mapping[str, Any]) -> list[str]:
    """Lines of Markdown, for those that MLflow has so far."""
    lines, own = [], record.submission
    for key, run, origin in _sources(record, folder, job):
        state, theirs = run.mirror_state(), origin.submission
        same_server = theirs.tracking_uri == own.tracking_uri or (theirs.embedded_mlflow and own.embedded_mlflow)
        if page := run_page(theirs.tracking_uri, state.experiment_id, state.run_id):
            # A link within the page holds under any address of the server, such as a tunnel's.
            target = page[page.index("#") :] if same_server else page
            lines.append(f"- `{_plain(key)}`: [`{_plain(origin.name)}`, run `{_plain(origin.id)}`]({target})")
    return lines


def _sources(record: Record, folder: RunFolder, job: Mapping[str, Any]) -> Iterator[tuple[str, RunFolder, Record]]:
    """By the key that names each. A run that is gone, or that this machine cannot read, is left out."""
    named = [(each.key, each.model, each.run) for each in record.inputs if each.run]
    models = {location for _, location, _ in named}
    after = [] if record.parent else [each for each in job.get("after") or () if each not in models]
    for key, location, run_id in [*named, *((f"after.{index}", each, "") for index, each in enumerate(after))]:
        with contextlib.suppress(InputError, OSError):
            run = run_at(location)
            # A sweep stands for its best trial. An export or a registered model may be of a run in this storage.
            if run_id and not (run and run.record().id == run_id):
                run = (run or folder).beside(run_id)
            if run:
                yield key, run, run.record()


def _plain(text: str) -> str:
    """Without what could end a span of code, or be read as Markdown or HTML."""
    return re.sub(r"[^\w .,:=/+-]", "_", text)
