"""The conformance suite: what every kind must do, checked in this process with no Ray.

`check_kind(kind)` runs all the checks. To make each a test of its own, call those in `CHECKS` with one `Subject`.
"""

import copy
import functools
import json
import math
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from raykiln import api
from raykiln.api.jobs import follow, log_notice
from raykiln.api.verification import differences_between, short_version
from raykiln.checks.job import load_document, load_job, preflight
from raykiln.client.submission import submit_new
from raykiln.client.target import Target
from raykiln.errors import InputError, RaykilnError
from raykiln.offline import SWITCHES
from raykiln.plugins.interface import Kind, find_kind
from raykiln.runs.fault_injection import Fault
from raykiln.runs.lookup import PathLike, cache_for, open_storage
from raykiln.spec.validation import validate

_EQUAL = 1e-6
_SAME_SCORE = 1e-4
"""A model is scored again in other batches than in training, so the sums round differently."""


class NotApplicable(Exception):
    """The kind lacks what a check is about, such as a model."""


class Subject:
    """A kind under test, with the runs that its checks share. `folder` is an empty one that takes them."""

    def __init__(self, kind: Kind | str, folder: PathLike, manual: PathLike | None = None) -> None:
        self.kind = find_kind(kind if isinstance(kind, str) else kind.name)[0]
        self.folder, self.manual = Path(folder), manual
        self.template = self.folder / "job.yaml"
        self.template.write_text(self.kind.template, encoding="utf-8")
        self.examples: Mapping[str, Mapping[str, Any]] = (
            pkgutil.resolve_name(self.kind.examples)(self.folder) if self.kind.examples else {"template": {}}
        )

    @functools.cached_property
    def runs(self) -> dict[str, api.Run]:
        """Each example's short version, unbroken."""
        return {name: self.run(name) for name in self.examples}

    def run(self, example: str, changes: Mapping[str, Any] | None = None, fault: Fault | None = None) -> api.Run:
        loaded = short_version(self.template, {**self.examples[example], **(changes or {})}, example)
        target, storage = Target.choose(None, local=True), open_storage(self.folder / "runs")
        folder = submit_new(loaded, target, storage, keep_services=False, notify=log_notice, fault=fault)
        return follow(api.Run(folder), log_notice, None, local=True)


def check_template(subject: Subject) -> None:
    """The template passes `check`, and the short version of each example runs and reports the objective."""
    api.check(subject.template)
    for name, run in subject.runs.items():
        _require(run.status == "succeeded", f"{name}: the run {run.status}, as {run.reason}.")
        objective = subject.kind.objective_of(validate(run.folder.job_document(), subject.kind.job))
        if objective is None:
            continue
        reported = {objective.metric, *objective.also} & {*run.metrics(), *(run.result or {})}
        _require(bool(reported), f"{name}: the run does not report its objective, {objective.metric}.")


def check_wrong_key(subject: Subject) -> None:
    """A misspelt key is refused with its line and a suggestion, in the job and in each of the template's sections."""
    job, template = load_job(subject.template).job, yaml.safe_load(subject.kind.template)
    sections = {key: getattr(job, key) for key, value in template.items() if isinstance(value, dict)}
    for section, settings in {None: job, **sections}.items():
        if not isinstance(settings, BaseModel):
            continue
        right = max(type(settings).model_fields, key=len)
        values, file = copy.deepcopy(template), subject.folder / "x.yaml"
        (values[section] if section else values)[wrong := right + right[-1]] = 1
        file.write_text(text := yaml.safe_dump(values, sort_keys=False), encoding="utf-8")
        line = text[: text.index(f"{wrong}:")].count("\n") + 1
        problems: list[str] = []
        try:
            load_job(file)
        except InputError as error:
            problems = [each.message for each in error.problems if each.place == f"{file}:{line}"]
        found = any(re.search(rf"\b{right}\b", message) for message in problems)
        _require(
            found, f"the key {wrong} in {section or 'the job'} is not refused at its line, with {right} suggested."
        )


def check_same_seed(subject: Subject) -> None:
    """One seed gives one result."""
    for name, run in subject.runs.items():
        metric, gap = _largest_difference(run, subject.run(name))
        _require(gap <= _EQUAL, f"{name}: two runs of one seed differ by {gap:.3g} in {metric}.")


def check_other_seed(subject: Subject) -> None:
    """Another seed gives another result, where the job says that it draws anything."""
    jobs = {name: load_document(run.folder.job_document()).job for name, run in subject.runs.items()}
    if not (drawing := {name: job for name, job in jobs.items() if job.draws()}):
        raise NotApplicable("Job.draws() says that no example draws anything.")
    for name, job in drawing.items():
        _, gap = _largest_difference(subject.runs[name], subject.run(name, {"seed": job.seed + 1}))
        _require(gap > 0, f"{name}: another seed gives the very same numbers.")


def check_resume(subject: Subject) -> None:
    """A stop and a resume give the unbroken result, unless `Job.resumes_exactly()` says that they cannot."""
    for name, unbroken in subject.runs.items():
        exact = load_document(unbroken.folder.job_document()).job.resumes_exactly()
        run = subject.run(name, fault="stop")
        if run.status == "stopped":
            api.resume(run, local=True)
        if exact:
            _require(run.record.attempts[-1].from_step > 0, f"{name}: the run did not stop at a checkpoint when asked.")
            metric, gap = _largest_difference(unbroken, run)
            _require(gap <= _EQUAL, f"{name}: a resumed run differs from an unbroken one by {gap:.3g} in {metric}.")
        _require(run.status == "succeeded", f"{name}: the resumed run {run.status}, as {run.reason}.")


def check_model(subject: Subject) -> None:
    """The loaded model reproduces the reported score."""
    if not subject.kind.load_model:
        raise NotApplicable("The kind has no model.")
    _require(subject.kind.score is not None, "the kind has a model, and no Kind.score to score it with.")
    for name, run in subject.runs.items():
        _require_score(f"{name}: the loaded model", run, _score(run, run))


def check_export(subject: Subject) -> None:
    """So does its export, in a fresh process."""
    if not (subject.kind.export and subject.kind.load_export and subject.kind.score):
        raise NotApplicable("The kind has no export that it can load and score.")
    pairs = [(str(run.dir), str(api.export(run, subject.folder / run.id))) for run in subject.runs.values()]
    scores = subject.folder / "scores.json"
    env = os.environ | SWITCHES | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__, json.dumps(pairs), str(scores)]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    _require(process.returncode == 0, f"a fresh process could not score the export:\n{process.stderr}")
    for (name, run), score in zip(subject.runs.items(), json.loads(scores.read_text()), strict=True):
        _require_score(f"{name}: the export", run, score)


def check_manual(subject: Subject) -> None:
    """The metrics and the results are those in the manual's tables whose first columns are `Metric` and `Result`.

    `<word>` in a name stands for any text. A row with words in a third column, which say when, need not be reported.
    """
    if subject.manual is None:
        raise NotApplicable("No page of a manual was given.")
    page, runs = Path(subject.manual).read_text(encoding="utf-8"), subject.runs.values()
    reported = {
        "Metric": {name for run in runs for name in run.metrics()},
        "Result": {name for run in runs for name in run.result or {}},
    }
    for heading, names in reported.items():
        listed = dict(_listed(page, heading))
        matches = {
            each: set(filter(re.compile(re.sub("<.+?>", ".+", re.escape(each))).fullmatch, names)) for each in listed
        }
        unlisted = sorted(names.difference(*matches.values()))
        _require(not unlisted, f"{subject.manual} does not list, under {heading}: {', '.join(unlisted)}.")
        missing = [name for name, always in listed.items() if always and not matches[name]]
        _require(not missing, f"no example reports what {subject.manual} lists under {heading}: {', '.join(missing)}.")


CHECKS: tuple[Callable[[Subject], None], ...] = (
    check_template,
    check_wrong_key,
    check_same_seed,
    check_other_seed,
    check_resume,
    check_model,
    check_export,
    check_manual,
)


def check_kind(kind: Kind | str, *, manual: PathLike | None = None) -> dict[str, str]:
    """Hold an installed kind to every check. `manual` is its page, in Markdown.

    Raises an AssertionError that names each check that failed. Returns those that do not apply, each with the reason.
    """
    skipped, failures = {}, []
    with tempfile.TemporaryDirectory(prefix="raykiln-conformance-") as folder:
        subject = Subject(kind, folder, manual)
        for check in CHECKS:
            try:
                check(subject)
            except NotApplicable as reason:
                skipped[check.__name__] = str(reason)
            except (AssertionError, RaykilnError) as error:
                failures.append(f"{check.__name__}: {error}")
                if check is check_template:  # The others need its runs.
                    raise AssertionError(f"{subject.kind.name} does not conform.\n{failures[0]}") from error
    _require(not failures, "\n".join([f"{subject.kind.name} does not conform.", *failures]))
    return skipped


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _largest_difference(one: api.Run, other: api.Run) -> tuple[str, float]:
    return max(differences_between(one, other).items(), key=lambda item: item[1])


def _score(run: api.Run, model: api.Run | str) -> dict[str, float]:
    loaded = load_document(run.folder.job_document())
    job = loaded.job.on_one_worker()
    data = preflight(loaded.kind, job, 1, cache_for(run.folder.store.parent)).data
    scores = pkgutil.resolve_name(loaded.kind.score or "")(api.load_model(model), job, data)
    return {name: float(value) for name, value in scores.items()}


def _require_score(what: str, run: api.Run, scores: Mapping[str, float]) -> None:
    _require(bool(scores), f"{what} has no score.")
    for name, value in scores.items():
        reported = (run.result or {}).get(name, math.nan)
        same = math.isclose(value, reported, rel_tol=_SAME_SCORE, abs_tol=_EQUAL)
        _require(same, f"{what} scores {name} {value:.6g}, and the run reported {reported:.6g}.")


def _listed(page: str, heading: str) -> Iterator[tuple[str, bool]]:
    """Each name in the first column of such tables, and whether it is always reported."""
    for table in re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n?)*)", page, re.MULTILINE):
        for row in table.splitlines():
            names, _, *when = re.split(r"(?<!\\)\|", row)[1:-1]
            yield from ((name, not "".join(when).strip()) for name in re.findall("`(.+?)`", names))


if __name__ == "__main__":
    scored = [_score(api.open_run(run), export) for run, export in json.loads(sys.argv[1])]
    Path(sys.argv[2]).write_text(json.dumps(scored))
