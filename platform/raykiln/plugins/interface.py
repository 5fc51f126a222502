"""Kinds are plug-ins, found through the entry-point group `raykiln.kinds`. The built-in ones are too."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from raykiln.errors import InputError, suggest
from raykiln.spec.job import Job


@dataclass(frozen=True)
class Plan:
    """What a job will do."""

    facts: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    tensor_elements: int | None = None
    """The size of the tensors that a worker's step computes on. It limits the threads of `cpus_per_worker: auto`."""


@dataclass(frozen=True)
class Prepared:
    """What a preflight found and made."""

    plan: Plan
    """The plan, now with exact figures."""
    fingerprint: str | None = None
    """Changes whenever the data does. A resume on other data is refused."""
    data: Any = None
    """Reaches the kind as `attempt.data`."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """A digest of each input, such as a file by its path, so that such a refusal can say which one changed."""
    former_fingerprint: str | None = None
    """What an earlier version of the kind made of the same data, so that its runs still resume."""


@dataclass(frozen=True)
class Objective:
    """The metric that ranks a kind's runs."""

    metric: str
    mode: Literal["min", "max"] = "min"
    also: tuple[str, ...] = ()
    """Metrics that stand in for it in runs that do not log it."""
    fallback: str | None = None
    """Another of the kind's metrics, which ranks runs between which this one does not mean the same."""


def is_under(key: str, *sections: str) -> bool:
    """Whether a dotted key is one of `sections`, or lies inside one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


@dataclass(frozen=True)
class Served:
    """A model as MLflow's registry offers it."""

    example: Any
    """An input, from which the signature is made: a data frame, an array, or a dict of arrays."""
    predict: Callable[..., Any]
    """`predict(inputs, **params)`"""
    params: dict[str, Any] = field(default_factory=dict)
    """With their defaults."""
    extra: str | None = None
    """The extra of Raykiln that the model needs."""


@dataclass(frozen=True)
class Kind:
    """A kind of job. Its module must import nothing heavy, so the heavy parts are `module:function` paths."""

    name: str
    summary: str
    job: type[Job]
    template: str
    """A commented job file."""
    run: str
    """`run(attempt) -> result`, called in the driver once the cluster has room."""
    objective: Objective | None = None
    """Without one, the first of a job's `metrics` ranks its runs. With neither, they are never ranked."""
    check: Callable[[Any, int], Plan] = lambda job, workers: Plan()
    """The quick check, `check(job, workers)`: paths and sizes, in well under a second."""
    preflight: str | None = None
    """`preflight(job, workers, cache) -> Prepared`, which may read all the data."""
    preflight_as_begun: str | None = None
    """Stands in for it once a run has worked on the data, and also gets that run's fingerprint. With it a kind can
    prepare the data as an earlier version of it did."""
    pins: Callable[[Any], Mapping[str, Callable[[], str]]] = lambda job: {}
    """The settings that name something that moves, such as a hub's branch: by dotted key, a function that gives the
    value held to today's version. A run keeps the first that it gets, and gives its preflight the job with that."""
    metrics: Callable[[Any], Sequence[Objective]] = lambda job: ()
    """What else a sweep of this job may rank by."""
    redefines: Callable[[Any, str, str], str | None] = lambda job, key, metric: None
    """`redefines(job, key, metric)`: what the metric measures that another value of this dotted key would change, such
    as "the validation data". None if it changes only how well the job does. Runs that differ in such a key are never
    ranked by that metric."""
    early_stopping_warnings: Callable[[Sequence[Any]], Sequence[str]] = lambda jobs: ()
    """Why it would be unfair to compare these jobs before their end."""
    children: Callable[[Any], Mapping[str, Job]] = lambda job: {}
    """Jobs of this kind to finish first, each as a child run. They become `attempt.children`, by the same names."""
    baselines: Callable[[Any], Mapping[str, Mapping[str, Any]]] = lambda job: {}
    """The costly ones, by name: jobs of any kind, as the values of a job file. Each is a child run, and its result
    lands in `result["baselines"]`."""
    report: str | None = None
    """`report(folder, result) -> Report`: what the run's report shows besides its result, baselines and curves."""
    model: str | None = None
    """The class of its trained model, a `Model`. Each of the next four hooks takes the place of a part of that."""
    load_model: str | None = None
    """`load_model(folder)`, which gives a run's trained model."""
    export: str | None = None
    """`export(folder, target)`, which fills the store `target` with that model, in its field's usual format."""
    load_export: str | None = None
    """`load_export(store)`, which gives the model from such files."""
    serve: str | None = None
    """`serve(model) -> Served`, for `register`. The model must load from the run's `artifacts/model` alone."""
    examples: str | None = None
    """`examples(folder) -> {name: overrides}`, for `raykiln.testing`: changes that make the template a job of seconds,
    one set for each of the kind's methods. It writes any data that the template names into `folder`."""
    score: str | None = None
    """`score(model, job, data) -> {result: value}`, for `raykiln.testing`: scores a loaded model as the run did.
    Without it, the model's `evaluate` gets the job's `data.test` or `data.val`."""
    workers_read_cache: bool = False
    """Whether `attempt.require_shared_storage` also checks the cache that the preflight filled."""
    workers_read_files: bool = True
    """Whether it also fetches the job's staged files. Turn it off if only the preflight and the driver read them."""
    packages: tuple[str, ...] = ()
    """The modules that every node must have. A missing one is named before the job starts."""
    extra: str | None = None
    """The extra of Raykiln that installs them."""

    @property
    def has_model(self) -> bool:
        return bool(self.model or self.load_model)

    def objective_of(self, job: Job) -> Objective | None:
        return self.objective or next(iter(self.metrics(job)), None)

    def install_advice(self) -> str:
        target = f"'PATH[{self.extra}]'" if self.extra else "PATH"
        return f"Run pip install {target} there, or in their image. PATH is Raykiln's checkout or wheel."


def installed_kinds() -> dict[str, EntryPoint]:
    return dict(_kinds_on(tuple(sys.path)))


@functools.cache
def _kinds_on(path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Finding them reads every installed package's metadata."""
    return {entry.name: entry for entry in sorted(entry_points(group="raykiln.kinds"))}


def find_kind(name: object) -> tuple[Kind, str]:
    """The kind of this name, and its import path."""
    entries = installed_kinds()
    if not isinstance(name, str) or name not in entries:
        problem = "is required." if name is None else f"there is no kind {name!r}."
        raise InputError.at("kind", f"{problem} {suggest(str(name), entries)}")
    path = entries[name].value
    return load_kind(path), path


def load_kind(path: str) -> Kind:
    try:
        kind = EntryPoint("", path, "").load()
    except (ImportError, AttributeError) as error:
        raise InputError.at("kind", f"{path} cannot be loaded: {error}. Install its package.") from None
    if not isinstance(kind, Kind):
        raise InputError.at("kind", f"{path} is not a raykiln.kinds.Kind. Correct the package's entry point.")
    return kind
