"""From a pipeline's file to its checked jobs, in an order in which each follows those that it names."""

import contextlib
import copy
import graphlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from raykiln.checks.job import LoadedJob, load_new, located
from raykiln.checks.sweep import listed_jobs
from raykiln.errors import InputError, Problem, nearest, suggest
from raykiln.plugins.interface import find_kind
from raykiln.runs.lookup import PathLike
from raykiln.runs.references import is_hub_id, is_registered, locate_model, naming_jobs, run_at, runs_after
from raykiln.spec.document import Document
from raykiln.spec.files import models_in
from raykiln.spec.overrides import Overrides
from raykiln.spec.pipeline import JOBS, NAME_TAG, split_pipeline
from raykiln.spec.validation import setting_keys
from raykiln.storage.store import open_store

_NOWHERE = "/no-run-yet"


@dataclass(frozen=True)
class LoadedPipeline:
    name: str
    documents: dict[str, Document]
    places: dict[str, str]
    storage: PathLike | None
    needs: dict[str, list[str]]
    """For each job, in the order in which they can run, the jobs that it names."""

    def load(self, job: str, runs: Mapping[str, str]) -> LoadedJob:
        """`runs` says where the runs of the jobs that it names are."""
        with naming_jobs(lambda text: runs[text] if text in self.documents else self._refuse_if_unknown(text)):
            loaded = load_new(copy.deepcopy(self.documents[job]), storage=self.storage)
        # On its own, a job takes the model of a run that has just been stopped. With that run in `after`, it fails.
        after = dict.fromkeys([*loaded.job.after, *(runs[each] for each in self.needs.get(job, ()))])
        return replace(loaded, job=loaded.job.model_copy(update={"after": list(after)}))

    @contextlib.contextmanager
    def blaming(self, job: str) -> Iterator[None]:
        """The input errors that the block raises get the job's name, and its line if they have no other."""
        try:
            yield
        except InputError as error:
            no_line, line = ("", self.places.get("")), self.places.get(f"{JOBS}.{job}", "")
            problems = (
                Problem(each.message, f"{job}.{each.key}".rstrip("."), line if each.place in no_line else each.place)
                for each in error.problems
            )
            raise InputError(*problems) from None

    def _refuse_if_unknown(self, text: str) -> None:
        """A bare name that is no job's may still be a run's or a folder's. A hub id needs its owner."""
        if "/" in text or is_registered(text):
            return
        location = locate_model(text, self.storage)
        if (run := run_at(location)) and run.store.name != text:
            # After a job is renamed, its former name would still find its last run.
            known = (run.resolved_job() or {}).get("tags", {}).get(NAME_TAG) != self.name
        else:
            known = not is_hub_id(location) and bool(open_store(location).names())
        if not known:
            others = " Name another run by its id, and a hub's model as OWNER/NAME." * (
                not nearest(text, self.documents)
            )
            raise InputError(f"the pipeline has no job {text!r}. {suggest(text, self.documents)}{others}")


def load_pipeline(document: Document, overrides: Overrides, storage: PathLike | None) -> LoadedPipeline:
    split = split_pipeline(document, overrides, lambda kind: set(setting_keys(find_kind(kind)[0].job)))
    pipeline = LoadedPipeline(split.name, split.jobs, document.places, storage, {})
    nowhere, jobs, problems = {name: os.path.join(_NOWHERE, name) for name in split.jobs}, {}, list[Problem]()
    for name in split.jobs:
        try:
            with pipeline.blaming(name):
                jobs[name] = pipeline.load(name, nowhere)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    named = {}
    for name, loaded in jobs.items():
        with pipeline.blaming(name), located(loaded.places):
            named[name] = _named_jobs(loaded, jobs, nowhere)
    order = _in_order(pipeline, jobs, named)
    return replace(pipeline, needs={name: list(dict.fromkeys(named[name].values())) for name in order})


def _named_jobs(loaded: LoadedJob, jobs: Mapping[str, LoadedJob], nowhere: Mapping[str, str]) -> dict[str, str]:
    """By the key that names each."""
    job_at, models = {location: name for name, location in nowhere.items()}, models_in(loaded.job)
    named = {key: job_at[each] for key, each in (models | runs_after(loaded.job)).items() if each in job_at}
    for key in (key for key in models if key in named and not jobs[named[key]].kind.has_model):
        advice = "To wait for it all the same, name it in `after`."
        raise InputError.at(key, f"{named[key]} is of kind {jobs[named[key]].kind.name}, which has no model. {advice}")
    # A sweep's driver reads its space, and would take a job's name for that of the newest run.
    with naming_jobs(nowhere.get):
        for _, trial in listed_jobs(loaded.job) if loaded.job.tune else ():
            for key in (key for key, each in models_in(trial).items() if each in job_at and each != models.get(key)):
                raise InputError.at(f"tune.space.{key}", "cannot range over a pipeline's jobs. Write a job for each.")
    return named


def _in_order(
    pipeline: LoadedPipeline, jobs: Mapping[str, LoadedJob], named: Mapping[str, dict[str, str]]
) -> list[str]:
    """As in the file, as far as that is possible."""
    try:
        graphlib.TopologicalSorter({name: keys.values() for name, keys in named.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        key = next(key for key, other in named[cycle[0]].items() if other == cycle[1])
        with pipeline.blaming(cycle[0]), located(jobs[cycle[0]].places):
            raise InputError.at(key, f"{' waits for '.join(cycle)}, so none can start. Remove one of these.") from None
    order: list[str] = []
    while ready := [name for name in named if name not in order and set(named[name].values()) <= set(order)]:
        order.append(ready[0])
    return order
