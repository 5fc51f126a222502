"""List the runs of a storage: filter them, fold children under their parents, and tell runs of one name apart."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, get_args

from raykiln.api.runs import DamagedRun, Run
from raykiln.client.startup_status import current_state
from raykiln.errors import InputError, suggest
from raykiln.runs.folder import NewerFormat
from raykiln.runs.index import Entry, RunIndex, Unreadable, read_each, read_run
from raykiln.runs.lookup import PathLike, open_storage
from raykiln.runs.record import Record, Status
from raykiln.spec.values import seconds

Words = str | Iterable[str] | None
Tags = Mapping[str, str | None] | Words

_FINISHING_SECONDS = 3600.0
"""How long after its last record a run may still read as running, while its driver hands MLflow the rest."""


@dataclass(frozen=True)
class Filter:
    """A run must have one of the values of each field that has any, and all of the tags."""

    statuses: list[str]
    kinds: list[str]
    names: list[str]
    owners: list[str]
    tags: list[tuple[str, str | None]]
    created_after: float | None
    created_before: float | None

    @classmethod
    def of(
        cls, status: Words, kind: Words, name: Words, tag: Tags, owner: Words, since: str | None, older_than: str | None
    ) -> "Filter":
        statuses = [word.strip() for each in _words("status", status) for word in each.split(",")]
        for word in statuses:
            if word not in get_args(Status):
                raise InputError(f"--status: no run is {word!r}. {suggest(word, get_args(Status))}")
        after, before = _time_ago("since", since), _time_ago("older-than", older_than)
        if after is not None and before is not None and after >= before:
            raise InputError(f"No run is both newer than {since} and older than {older_than}. Swap the two times.")
        kinds = [word.strip() for each in _words("kind", kind) for word in each.split(",")]
        return cls(statuses, kinds, _words("name", name), _words("owner", owner), _tags(tag), after, before)

    def takes_facts(self, name: str, kind: str, owner: str | None, created_at: float) -> bool:
        """By what never changes in a run."""
        return (
            (not self.names or any(name == each or fnmatchcase(name, each) for each in self.names))
            and (not self.kinds or any(fnmatchcase(kind, each) or kind.startswith(f"{each}.") for each in self.kinds))
            and (not self.owners or owner in self.owners)
            and (self.created_after is None or created_at >= self.created_after)
            # A damaged run has no age, and must not pass for an old one in a list of what to remove.
            and (self.created_before is None or 0 < created_at < self.created_before)
        )

    def takes_tags(self, tags: Mapping[str, str]) -> bool:
        return all(name in tags and value in (None, tags[name]) for name, value in self.tags)

    def takes(self, run: Run) -> bool:
        return (
            self.takes_facts(run.name, run.kind, run.owner, run.record.created_at)
            and (not self.statuses or run.status in self.statuses)
            and (not self.tags or self.takes_tags(run.tags))
        )


def _words(option: str, given: Words) -> list[str]:
    words = [given] if isinstance(given, str) else list(given or ())
    if not all(words):  # As from a shell's variable that is not set.
        raise InputError(f"--{option} is empty. Give it a value, or leave it out.")
    return words


def _tags(given: Tags) -> list[tuple[str, str | None]]:
    if isinstance(given, Mapping):
        return [(name, None if value is None else str(value)) for name, value in given.items()]
    parts = [each.partition("=") for each in _words("tag", given)]
    if not all(name for name, _, _ in parts):
        raise InputError("--tag has no key before its =. Write KEY, or KEY=VALUE.")
    return [(name, value if has_value else None) for name, has_value, value in parts]


def _time_ago(option: str, duration: str | None) -> float | None:
    try:
        return None if duration is None else time.time() - seconds(str(duration))
    except ValueError:
        raise InputError(f"--{option}: expected a time such as 90m, 12h or 30d, got {duration!r}.") from None


@dataclass(frozen=True)
class Listing:
    runs: list[Run]
    folded: Mapping[str, int]
    """By a run's id, how many runs that pass the filter are folded under it."""
    left_out: int
    """How many more the limit has cut off."""


def select_runs(
    wanted: Filter, *, limit: int | None, children: bool, rescan: bool, storage: PathLike | None
) -> Listing:
    if limit is not None and limit < 0:
        raise InputError(f"--limit is {limit}. Give how many runs to list, or 0 for all.")
    with RunIndex(open_storage(storage), rescan=rescan) as index:
        entries = _passing(index, wanted)
        entries, folded = (entries, {}) if children else _fold(entries)
        damaged: list[Run] = [DamagedRun(each) for each in index.unreadable if not isinstance(each.error, NewerFormat)]
        runs = list(filter(wanted.takes, damaged))
        limit = limit or len(runs) + len(entries)
        # A run may have changed or gone since it was chosen. The next ones then take its place.
        while entries and (room := limit - len(runs)) > 0:
            runs += filter(wanted.takes, _open(index, entries[:room]))
            entries = entries[room:]
    runs.sort(key=lambda run: (run.status != "damaged", -run.record.created_at))
    return Listing(runs[:limit], folded, len(entries) + len(runs[limit:]))


def _passing(index: RunIndex, wanted: Filter) -> list[Entry]:
    """Each step reads more of a run than the one before, and of fewer runs."""
    entries = [
        each for each in index.entries() if wanted.takes_facts(each.name, each.kind, each.owner, each.created_at)
    ]
    if wanted.tags:
        entries = [each for each in index.with_tags(entries) if wanted.takes_tags(each.tags or {})]
    if not wanted.statuses:
        return entries
    entries = index.with_status(entries)
    unsure = [each for each in entries if _may_mislead(each, wanted)]
    states = read_each(index.storage, lambda each: read_run(index.folder(each), current_state), unsure)
    true = {each.folder: getattr(state, "status", None) for each, state in zip(unsure, states, strict=True)}
    return [each for each in entries if true.get(each.folder, each.status) in wanted.statuses]


def _may_mislead(entry: Entry, wanted: Filter) -> bool:
    """Whether the status that is written may differ from the true one, and so mislead this filter."""
    if entry.status in ("queued", "running"):
        return wanted.statuses != ["succeeded"]
    return "running" in wanted.statuses and time.time() - (entry.ended_at or 0) < _FINISHING_SECONDS


def _fold(entries: list[Entry]) -> tuple[list[Entry], Counter[str]]:
    """The runs whose parent is not among them, and how many of the others each one stands for."""
    parents = {each.id: each.parent for each in entries}
    tops = [_lineage(each.id, parents)[0] for each in entries]
    rows = [each for each, top in zip(entries, tops, strict=True) if top == each.id]
    return rows, Counter(top for each, top in zip(entries, tops, strict=True) if top != each.id)


def _lineage(run_id: str, parents: Mapping[str, str | None]) -> list[str]:
    """From its furthest ancestor among `parents` down to itself. Runs that name each other as parents stand alone."""
    line = [run_id]
    while (parent := parents[line[0]]) is not None and parent in parents:
        if parent in line:
            return [run_id]
        line.insert(0, parent)
    return line


def _open(index: RunIndex, entries: list[Entry]) -> Iterator[Run]:
    opened = read_each(index.storage, lambda each: read_run(index.folder(each), Run), entries)
    for entry, run in zip(entries, opened, strict=True):
        if isinstance(run, Run):
            index.correct(entry, run.record)
            yield run
        else:
            index.confirmed([entry])
            if isinstance(run, Unreadable) and not isinstance(run.error, NewerFormat):
                yield DamagedRun(run)


def list_runs(
    *,
    status: Words = None,
    kind: Words = None,
    name: Words = None,
    tag: Tags = None,
    owner: Words = None,
    since: str | None = None,
    older_than: str | None = None,
    limit: int | None = None,
    children: bool = True,
    rescan: bool = False,
    storage: PathLike | None = None,
) -> list[Run]:
    """Newest first. Those whose record is damaged come before all, with the status `damaged`.

    The filters are those of `raykiln ls`. `children=False` leaves out a run whose parent passes them too.
    """
    wanted = Filter.of(status, kind, name, tag, owner, since, older_than)
    return select_runs(wanted, limit=limit, children=children, rescan=rescan, storage=storage).runs


def as_tree(runs: Sequence[Run]) -> list[tuple[int, Run]]:
    """Each run with its depth, and followed by its children."""
    parents = {run.id: run.record.parent for run in runs}
    places = {run.id: place for place, run in enumerate(runs)}
    paths = [([places[each] for each in _lineage(run.id, parents)], run) for run in runs]
    return [(len(path) - 1, run) for path, run in sorted(paths, key=lambda pair: pair[0])]


def differences(runs: Sequence[Run]) -> dict[Run, dict[str, Any]]:
    """Each run's values for the settings that differ among the runs of its name and kind, or among its siblings."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.record.parent, run.record.parent or run.name, run.kind].append(run)
    compared = [run for group in groups.values() if len(group) > 1 for run in group]
    read = read_each(compared[0].folder.store, lambda run: run.settings, compared) if compared else []
    values = {run: settings | _origin(run.record) for run, settings in zip(compared, read, strict=True) if settings}
    found: dict[Run, dict[str, Any]] = {run: {} for run in runs}
    for group in groups.values():
        members = [run for run in group if run in values]
        # What someone wrote comes first, as a default often differs only because of that.
        written = {key for run in members for key in run.record.places}
        keys = sorted({key: None for run in members for key in values[run]}, key=lambda key: key not in written)
        keys = [key for key in keys if key != "name" and _vary([values[run].get(key) for run in members])]
        found |= {run: {key: values[run][key] for key in keys if key in values[run]} for run in members}
    return found


def _origin(record: Record) -> dict[str, str]:
    """What tells two runs of the same settings apart."""
    fork, code = record.forked_from, record.code_digest
    return ({"from": f"{fork.run}@{fork.step}"} if fork else {}) | ({"code": code[:8]} if code else {})


def _vary(values: list[Any]) -> bool:
    # NaN differs from itself, but not as text.
    return any(each != values[0] and json.dumps(each) != json.dumps(values[0]) for each in values)
