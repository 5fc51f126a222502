"""`rm`: remove runs that nothing needs."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykiln.api.jobs import log_notice
from raykiln.api.runs import Run
from raykiln.client.startup_status import current_state
from raykiln.client.submission import Notify, this_user
from raykiln.client.target import Target
from raykiln.errors import InputError, RaykilnError, ServiceError
from raykiln.runs.folder import RunFolder
from raykiln.runs.index import is_there
from raykiln.runs.lookup import PathLike, find_run, name_in_commands, open_storage
from raykiln.runs.needs import Census, Known, places_around, real_place
from raykiln.runs.record import Submission
from raykiln.runs.removal import (
    Member,
    Removing,
    clear_strays,
    family_of,
    holding,
    require_own_folder,
    stored_record,
)
from raykiln.services.embedded import Embedded
from raykiln.storage.store import Store, open_store
from raykiln.terminal import command
from raykiln.tracking import variables
from raykiln.tracking.links import without_password

if TYPE_CHECKING:
    from raykiln.tracking.server import Server


@dataclass(frozen=True)
class RemovedRun:
    id: str
    name: str | None
    status: str
    owner: str | None
    parent: str | None
    dir: str
    bytes: int
    mlflow_run_id: str | None
    """Of the page that is marked as deleted."""


@dataclass(frozen=True)
class Removal:
    runs: list[RemovedRun]
    """Each before its own trials and children."""
    removed: bool = False

    @property
    def bytes(self) -> int:
        return sum(run.bytes for run in self.runs)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"bytes": self.bytes}


def remove_runs(
    *runs: Run | PathLike,
    storage: PathLike | None = None,
    confirm: Callable[[Removal], bool] | None = None,
    any_owner: bool = False,
    without_mlflow: bool = False,
    notify: Notify = log_notice,
) -> Removal:
    """Remove the runs with their trials and children, or none if one of them is refused.

    `confirm` is shown what will go, and nothing goes unless it returns True.
    """
    if not runs:
        raise InputError("Name the runs to remove. `raykiln ls` lists them.")
    with Remover(open_storage(storage), any_owner, without_mlflow, notify) as remover:
        places = [run.folder.store if isinstance(run, Run) else _place_of(run, remover.storage) for run in runs]
        storages = {real_place(each): each for each in (remover.storage, *(place.parent for place in places))}
        finished = {real_place(each) for storage in storages.values() for each in remover.finish_earlier(storage)}
        # So the command that was killed can be repeated as it was.
        wanted = [run for run, place in zip(runs, places, strict=True) if real_place(place) not in finished]
        if not (named := [_find(run, remover.storage) for run in wanted]):
            return Removal([], removed=True)
        families = _families(named)
        members = [folder for family in families for folder in family]
        pages = remover.require_free(members)
        removal = Removal([_describe(folder, pages.get(folder)) for folder in members])
        if confirm and not confirm(removal):
            return removal
        with contextlib.ExitStack() as stack:
            holds = {folder: stack.enter_context(holding(folder)) for folder in members}
            if _families(named) != families:
                raise InputError("The runs have changed since they were listed. Nothing was removed. Try again.")
            if confirm:  # The question may have waited for hours.
                pages = remover.require_free(members, held=True)
            begun = []
            for family in families:
                listed = [Member.of(folder, _submission(folder), pages.get(folder)) for folder in family]
                begun.append(removing := Removing.begin(family[0].store.parent, this_user(), listed))
                for folder in family:
                    removing.take_away(holds[folder])
        for removing in begun:
            remover.complete(removing)
    return replace(removal, removed=True)


def other_owner(run: Known) -> str | None:
    """Who the run belongs to, if that is known to be somebody else."""
    if run.record and run.record.user:
        return None if run.record.user == this_user() else run.record.user
    uid = os.getuid() if run.folder.store.remote else run.folder.store.root.stat().st_uid
    return None if uid == os.getuid() else f"the account {uid}"


@dataclass
class Remover(contextlib.ExitStack):
    """An embedded MLflow that it starts stays up until its block ends."""

    storage: Store
    any_owner: bool
    without_mlflow: bool
    notify: Notify
    undeleted: dict[str, str] = field(default_factory=dict)
    """By place, why the storage did not delete the files of an earlier `rm`."""
    _uris: dict[tuple[str, bool] | None, tuple[str, bool]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__()

    def require_free(self, folders: Sequence[RunFolder], *, held: bool = False) -> dict[RunFolder, str]:
        """Refuse unless all of them may go. Returns their pages in MLflow."""
        for folder in folders:
            require_own_folder(folder)
        runs = [Known(each, stored_record(each), live=False) if held else _as_of_now(each) for each in folders]
        problems = [problem for run in runs if (problem := self._own_obstacle(run))]
        if problems := problems or self._needs_of_others(runs):
            raise InputError(*problems)
        pages: dict[RunFolder, str] = {}
        for run in () if self.without_mlflow else runs:
            page, versions = self._look_up(run)
            pages |= {run.folder: page} if page else {}
            if versions:
                advice = "Delete that in MLflow's registry first, or keep the run."
                problems.append(f"Run {run.id} is registered as {', '.join(versions)}. {advice}")
        if problems:
            raise InputError(*problems)
        return pages

    def finish_earlier(self, storage: Store) -> list[Store]:
        """Complete what a killed `rm` began, and give the runs that are gone. One that is in use again stays."""
        clear_strays(storage)
        gone = []
        for removing in Removing.left_in(storage):
            if removing.user == this_user() or self.any_owner:
                try:
                    self._finish(removing)
                except (RaykilnError, OSError) as error:
                    self.notify(f"warning: An earlier `rm` of run {removing.members[0].name} is not complete. {error}")
                    if isinstance(error, OSError):
                        self.undeleted |= dict.fromkeys(map(str, removing.remains()), str(error))
                gone += [each.store for each in map(removing.folder, removing.members) if not is_there(each)]
        return gone

    def complete(self, removing: Removing) -> None:
        """For the runs that are gone: delete their files, and mark their pages."""
        removing.delete_files()
        for member in removing.members:
            if member.page and removing.is_gone(member):
                if self.without_mlflow:
                    return
                from raykiln.tracking.pages import mark_deleted

                try:
                    mark_deleted(self._server(member.submission), member.page)
                except ServiceError as error:
                    later = f"Each `rm` and `gc --delete` tries again, while {removing.note} is there."
                    cause = str(error).rstrip(".")
                    self.notify(f"warning: Run {member.name} is gone, but not from MLflow: {cause}. {later}")
                    return
        removing.end()

    def _finish(self, removing: Removing) -> None:
        left = removing.untouched()
        if any((lease := folder.leases.newest()) and lease.started and lease.alive() for folder in left):
            return  # That `rm` may still be at work.
        if left and removing.is_decided():
            try:
                self.require_free(left)
            except InputError as error:
                self.notify(f"warning: The children of run {removing.members[0].name} stay. {error}")
            else:
                for folder in left:
                    with holding(folder) as hold:
                        removing.take_away(hold)
        if removing.is_decided():
            self.notify(f"Finishing the earlier removal of run {removing.members[0].name}.")
        self.complete(removing)

    def _own_obstacle(self, run: Known) -> str | None:
        if run.live:
            stop = command("stop", self._name(run))
            return f"Run {run.id} is {run.status if run.record else 'going'}. Stop it first: `{stop}`."
        if not self.any_owner and (owner := other_owner(run)):
            return f"Run {run.id} belongs to {owner}. To remove it all the same, add --any-owner."
        return None

    def _needs_of_others(self, runs: Sequence[Known]) -> list[str]:
        going = {real_place(run.folder.store): run for run in runs}
        census = Census.of({self.storage, *(run.folder.store.parent for run in runs)})
        for words in census.unread:
            self.notify(f"warning: {words}")
        problems = []
        for other in (each for each in census if real_place(each.folder.store) not in going):
            for run, need in _needed_by(other, going):
                both = command("rm", self._name(run), self._name(other))
                problems.append(f"Run {run.id} {need}. To remove both: `{both}`.")
        return list(dict.fromkeys(problems))

    def _name(self, run: Known) -> str:
        return name_in_commands(run.folder, run.record, open_storage()) if run.record else str(run.folder.store)

    def _look_up(self, run: Known) -> tuple[str | None, list[str]]:
        submission, noted = _submission(run.folder), run.folder.mirror_state().run_id
        if not (submission.tracking_uri if submission else noted):
            return None, []
        advice = "To remove it without a look at the registry, and leave its page as it is, add --without-mlflow."
        if submission and submission.embedded_mlflow and (owner := other_owner(run)):
            raise InputError(f"Run {run.id} is tracked in the embedded MLflow of {owner}. {advice}")
        from raykiln.tracking.pages import look_up
        from raykiln.tracking.server import Fault

        try:
            found = look_up(server := self._server(submission), run.folder, run.record)
        except Fault as fault:
            asked = f"MLflow at {without_password(server.uri)} did not say whether run {run.id} is registered"
            raise ServiceError(f"{asked}: {fault.advising('Check that it is up.')} {advice}") from None
        if not (submission or found.page or found.versions):
            cause = f"Run {run.id} is damaged, and MLflow at {without_password(server.uri)} does not know it."
            raise InputError(f"{cause} Set MLFLOW_TRACKING_URI to its server. {advice}")
        return found.page, found.versions

    def _server(self, submission: Submission | None) -> "Server":
        """The run's own, or for a damaged run the shell's."""
        from raykiln.tracking.server import Server

        key = (submission.tracking_uri, submission.embedded_mlflow) if submission else None
        if key not in self._uris:
            if Target.choose("local", submission).tracking_uri is None:
                self.enter_context(Embedded().in_use())
            target = Target.of_tracking(submission, keep=False, notify=self.notify)
            self._uris[key] = target.tracking(), target.tracking_uri is None
        uri, embedded = self._uris[key]
        workspace = submission.workspace if submission else variables.workspace()
        return Server.at(uri, workspace, submission.registry_uri if submission else None, embedded)


def _needed_by(other: Known, going: dict[str, Known]) -> Iterable[tuple[Known, str]]:
    """The runs among `going` that `other` needs, and why."""
    who, record = f"run {other.id}", other.record
    if record and (other.unfinished or record.sweep):
        for child in other.folder.own_children():
            if run := going.get(real_place(child.store)):
                if other.unfinished:
                    yield run, f"is a child of {who}, which is {other.status} and needs it to finish"
                elif run.id == (record.result or {}).get("best"):
                    yield run, f"is the best trial of sweep {other.id}, and so its model"
    if other.unfinished:
        named = [(going[place], key) for at, key in other.named().items() for place in going.keys() & places_around(at)]
        words = other.tuned_words() if record and record.sweep else {}
        for run in going.values() if words else ():
            named += [(run, words[word]) for word in (run.id, run.record and run.record.name) if word in words]
        for run, key in named:
            yield run, f"is named in {key} by {who}, which is {other.status} and has not finished"
    elif (base := other.base()) and (run := going.get(real_place(base[0]))):
        entry = base[1]
        if not (entry and (entry.parent.exists(entry.name) or entry.parent.exists(f"{entry.name}.json"))):
            yield run, f"holds the only copy of the base that the model of {who} is built on"


def _place_of(run: PathLike, storage: Store) -> Store:
    """Where the run would be if this were its id or its address."""
    text = os.fspath(run)
    return open_store(text) if "/" in text or not text.strip(".") else storage / text


def _find(run: Run | PathLike, storage: Store) -> RunFolder:
    store = (run.folder if isinstance(run, Run) else find_run(run, storage)).store
    if ".." in store.root.parts:
        if store.remote:
            raise InputError(f"{store} is no run's address. Give it without `..`.")
        link = os.path.islink(store.root)
        store = Store(Path(os.path.realpath(store.root.parent), store.name) if link else store.root.resolve())
    if not is_there(folder := RunFolder(store)):
        raise InputError(f"{store} is no run any more. `raykiln ls` lists those that are left.")
    return folder


def _families(named: Iterable[RunFolder]) -> list[list[RunFolder]]:
    """A run that is named twice, or beside its parent, counts once."""
    named = list(named)
    for folder in named:
        require_own_folder(folder)
    families = {real_place(folder.store): family_of(folder) for folder in named}
    children = {real_place(each.store) for family in families.values() for each in family[1:]}
    return [family for place, family in families.items() if place not in children] or list(families.values())[:1]


def _as_of_now(folder: RunFolder) -> Known:
    """Only Ray knows that a driver which has not started never will."""
    if stored_record(folder) is None:
        return Known.of(folder)
    return Known(folder, state := current_state(folder), state.active)


def _submission(folder: RunFolder) -> Submission | None:
    if (record := stored_record(folder)) is None:
        return None
    if not record.submission.tracking_uri:
        return record.submission
    from raykiln.tracking.server import Server

    # The job's own variables may name the workspace.
    return record.submission.model_copy(update={"workspace": Server.of(folder, "").workspace})


def _describe(folder: RunFolder, page: str | None) -> RemovedRun:
    run, size = Known.of(folder), sum(each.bytes for each in folder.store.usage().values())
    name, owner, parent = (getattr(run.record, key, None) for key in ("name", "user", "parent"))
    return RemovedRun(run.id, name, run.status, owner, parent, str(folder.store), size, page)
