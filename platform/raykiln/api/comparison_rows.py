"""Which runs are seeds of one experiment, and so share a row of a comparison."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raykiln.api.runs import Run
from raykiln.checks.resuming import INPUTS_FILE
from raykiln.driver.sweeps.trials import read_trials
from raykiln.errors import InputError
from raykiln.plugins.interface import is_under, load_kind
from raykiln.runs.folder import CODE_FILE
from raykiln.spec.files import map_paths
from raykiln.spec.job import Job, flatten
from raykiln.spec.secrets import shareable, written_secrets
from raykiln.spec.validation import validate

_NOT_SETTINGS = ("name", "seed")
_SHOWN_DIGITS = 12


@dataclass(frozen=True)
class Member:
    run: Run
    job: Job | None
    """None if its kind is not installed here, or no longer takes the job."""
    seed: Any
    settings: dict[str, Any]
    origin: dict[str, str | None]
    """What else it came from, but for its data."""
    inputs: dict[str, str]
    """A digest of each part of its data."""

    @classmethod
    def of(cls, run: Run) -> "Member":
        document, record, job = run.folder.job_document(), run.record, None
        with contextlib.suppress(InputError):
            job = validate(document, load_kind(record.entry).job)
        given = job.values() if job else document.values
        # An earlier release may have stored a secret, and a comparison's page is made to be passed on.
        values, shared = dict(flatten(given)), dict(flatten(shareable(given)))
        values |= {key: shared[key] for each in written_secrets(given) for key in shared if is_under(each.key, key)}
        values |= {key: value for key, value in run.settled().items() if key in values}
        fork = record.forked_from
        origin = {
            "code": _code(run),
            "raykiln": record.versions.get("raykiln"),
            "forked_from": f"{fork.run} at step {fork.step}" if fork else None,
        }
        settings = {key: value for key, value in values.items() if key not in _NOT_SETTINGS}
        inputs = run.folder.control.read_note(INPUTS_FILE, dict) or {}
        return cls(run, job, values.get("seed"), settings, origin, inputs)

    @property
    def fingerprint(self) -> str | None:
        return self.run.record.data_fingerprint

    @property
    def files(self) -> dict[str, str]:
        return {name: digest for name, digest in self.inputs.items() if os.path.isabs(name)}

    def paths(self) -> list[str]:
        """The paths and patterns in its settings."""
        found: list[str] = []

        def note(text: str, _: object) -> str:
            found.append(text)
            return text

        if self.job:
            map_paths(self.job, note)
        return found


def _code(run: Run) -> str | None:
    digest, control = run.record.code_digest, run.folder.control
    if digest is None and control.exists(CODE_FILE):
        digest = control.digest(CODE_FILE)
    changes = [f", new from step {each.from_step}" for each in run.record.attempts if each.new_code]
    return digest and digest[:_SHOWN_DIGITS] + "".join(changes)


@dataclass(frozen=True)
class LeftOut:
    """A sweep's trial that cannot be shown."""

    sweep: str
    trial: int | None
    run: str | None
    settings: dict[str, Any]
    reason: str


def trials_of(sweep: Run) -> tuple[list[Member], list[LeftOut]]:
    members, left_out = [], []
    if not (trials := read_trials(sweep.folder)):
        reason = "its list of trials is gone" if sweep.status == "succeeded" else "it has started none"
        left_out.append(LeftOut(sweep.id, None, None, {}, reason))
    for trial in trials:
        folder = sweep.folder.beside(trial.id)
        try:
            members.append(Member.of(Run(folder)))
        except (InputError, OSError) as error:
            absent = f"{folder.store} is missing" if trial.outcome else "it has not started, or its folder is missing"
            reason = str(error) if folder.store.names() else absent
            left_out.append(LeftOut(sweep.id, trial.number, trial.id, trial.settings, reason.rstrip(".")))
    return members, left_out


def into_rows(members: Sequence[Member]) -> list[list[Member]]:
    alike: dict[str, dict[str | None, dict[object, Member]]] = {}
    for each in members:
        key, record = json.dumps([each.run.status, each.settings, each.origin], sort_keys=True), each.run.record
        # A copy of a run's folder is the same run, and no further seed.
        alike.setdefault(key, {}).setdefault(each.fingerprint, {}).setdefault((record.id, record.created_at), each)
    rows = []
    for by_data in alike.values():
        parts = [list(own.values()) for own in by_data.values()]
        rows += [[each for part in parts for each in part]] if _follows_the_seed(parts) else parts
    return rows


def _follows_the_seed(parts: Sequence[Sequence[Member]]) -> bool:
    """A kind may split or generate its data by the seed. Then the fingerprints differ, and what was read does not."""
    everyone, first = [each for part in parts for each in part], parts[0][0]
    if len({(each.seed, each.fingerprint) for each in everyone}) > len({each.seed for each in everyone}):
        return False
    if first.inputs and all(each.inputs == first.inputs for each in everyone):
        return True
    return all(_of_one_sweep(first, each) and each.files == first.files for each in everyone)


def _of_one_sweep(one: Member, other: Member) -> bool:
    return one.run.record.parent is not None and one.run.record.parent == other.run.record.parent


def data_of(row: Sequence[Member]) -> str | None:
    """A short name for the row's data."""
    first, *others = sorted({each.fingerprint or "" for each in row})
    if others:
        return f"{hashlib.sha256(' '.join([first, *others]).encode()).hexdigest()[:_SHOWN_DIGITS]} (by seed)"
    return first[:_SHOWN_DIGITS] or None


def read_other_data(one: Member, other: Member) -> bool:
    """Whether the data differ in a way that no setting accounts for. The kind judges those that do."""
    if None in (one.fingerprint, other.fingerprint) or one.fingerprint == other.fingerprint:
        return False
    if _of_one_sweep(one, other) and one.settings != other.settings:
        return False  # A sweep stops when its files change.
    if any(digest != other.files.get(name, digest) for name, digest in one.files.items()):
        return True
    if one.settings == other.settings:
        return not _follows_the_seed([[one], [other]])
    return not (one.files and one.files == other.files) and one.paths() == other.paths()
