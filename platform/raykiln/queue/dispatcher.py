"""The one process on a head that holds the waiting jobs, starts each driver in its turn, and again if it dies."""

import logging
import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from raykiln.cluster.jobs_client import users_token
from raykiln.errors import RaykilnError
from raykiln.queue.board import ENTRY_PREFIX, WITHDRAWAL_PREFIX, Board
from raykiln.queue.head import Head, Launch
from raykiln.queue.spool import Entry, Spool, spool_folder
from raykiln.queue.tickets import Ticket
from raykiln.queue.turns import Turns, take_turns, ticket_of
from raykiln.storage.store import Store

logger = logging.getLogger("raykiln.queue")

_POLL_SECONDS, _TURN_SECONDS, _STAND_IN_SECONDS = 0.05, 0.25, 1.0
_IDLE_SECONDS = 60.0
_REJOINING_SECONDS = 300.0
_NEW_SECONDS = 900.0
"""A new job whose storage the head does not find has the wrong one. For an older job, that is an outage."""
_OUTAGE_PAUSE_SECONDS, _LONGEST_OUTAGE_SECONDS = 30.0, 7 * 86400.0
_SPARE_DEATHS = 3
"""The run's record counts its retries. This bounds the drivers that die before they can write there."""
_WITHOUT_ROOM_AT_ONCE = 2
_ASKED = " (the autoscaler has been asked for nodes)"


class Dispatcher:
    def __init__(self, spool: Spool, head: Head, job_number: int | None = None) -> None:
        self._spool, self._head, self._job_number = spool, head, job_number
        self.entries = {entry.name: entry for entry in spool.entries()}
        self._fallen: set[str] = set()
        """The folders of awaited runs that did not succeed. Those that wait for one need no room to fail."""
        self._paused_until: dict[str, float] = {}
        """By storage. Its jobs wait together during an outage, and so keep their order."""
        self._began = time.time()
        self._board: Board | None = None
        self._expected: list[Ticket] | None = None
        self._stood_in_at = 0.0

    def take_in(self) -> bool:
        """Save what clients have sent. Whether there was any."""
        sent, withdrawn = self._head.uploads(ENTRY_PREFIX), self._head.uploads(WITHDRAWAL_PREFIX)
        for uri in sent:
            try:
                self._add(Entry.model_validate_json(self._head.read(uri) or ""))
            except ValueError:
                logger.warning("%s is no job, or its code is gone.", uri)  # The error's text would show its secrets.
            self._head.delete(uri)
        for uri in withdrawn:
            # One that has a Ray job is stopped through its folder, and ends as any other.
            if (entry := self.entries.get((self._head.read(uri) or b"").decode())) and not self._launch(entry):
                self._close(entry) if entry.begun else self._drop(entry, succeeded=False)
            self._head.delete(uri)
        return bool(sent or withdrawn)

    def turn(self) -> None:
        going = self._review()
        idle = [entry for entry in self.entries.values() if entry.name not in going]
        labels = {each.folder: each.labels for each in self.entries.values()}
        nodes, scales = self._head.nodes() if self.entries else ([], False)
        reasons = {each.name: reason for each in idle if (reason := self._held_back(each, labels))}
        without_room = [each for each in idle if self._needs_no_room(each) and each.name not in reasons]
        reasons |= {each.name: "waiting for its turn to end" for each in without_room}

        # The marks were read before the ledger's tickets, as a driver moves from the one to the other.
        held = [self.entries[name] for name, launch in going.items() if launch.holds_place]
        arriving = [ticket_of(each, nodes, scales) for each in held if not self._needs_no_room(each)]
        busy = len(held) - len(arriving)
        ready = [each for each in idle if each.name not in reasons]
        others = {each.id: each for each in [*arriving, *self._head.tickets()]} if ready else {}
        turns = take_turns(ready, list(others.values()), nodes, scales, time.time() - self._began < _REJOINING_SECONDS)
        reasons |= {entry.name: reason + _ASKED * scales for entry, _, reason in turns.waiting}

        if (expected := [*arriving, *turns.expected]) != self._expected:
            self._head.expect(expected)
            self._expected = expected
        starting = [*turns.starting, *without_room[: max(0, _WITHOUT_ROOM_AT_ONCE - busy)]]
        self._publish(reasons, turns, scales)
        for entry in starting:
            self._start(entry)

    def _add(self, entry: Entry) -> None:
        if entry.name in self.entries:  # Its sender has tried again.
            return
        for uri in entry.packages:
            if not self._spool.has_package(uri):
                if (archive := self._head.read(uri)) is None:
                    raise ValueError
                self._spool.save_package(uri, archive)
        self._save(entry)
        for earlier in [each for each in self.entries.values() if each.folder == entry.folder and each is not entry]:
            self._drop(earlier, succeeded=False)  # The run was resumed.
        self._fallen.discard(entry.folder)

    def _launch(self, entry: Entry) -> Launch | None:
        return self._head.launch(entry) if entry.begun else None

    def _review(self) -> dict[str, Launch]:
        """Those of the Ray jobs that are still going."""
        going = {}
        for entry in list(self.entries.values()):
            if (launch := self._launch(entry)) is None:
                continue
            if launch.state == "going":
                going[entry.name] = launch
                if launch.has_a_driver and (entry.shut_out_since or not entry.had_a_driver):
                    self._save(entry.but(had_a_driver=True, shut_out_since=None))
            elif entry.closing or launch.state in ("succeeded", "ended"):
                self._drop(entry, succeeded=launch.state == "succeeded")
            else:
                self._head.forget(entry)
                self._try_again(entry, launch)
        return going

    def _try_again(self, entry: Entry, launch: Launch) -> None:
        now, again = time.time(), entry.but(restarts=entry.restarts + 1)
        if launch.state == "no storage":
            since, is_new = entry.shut_out_since or now, not entry.had_a_driver and now - entry.queued_at < _NEW_SECONDS
            if not is_new and now - since < _LONGEST_OUTAGE_SECONDS:
                self._paused_until[entry.storage] = now + _OUTAGE_PAUSE_SECONDS
                return self._save(again.but(shut_out_since=since))
        elif (launch.state == "died" or entry.had_a_driver) and entry.deaths < entry.retries + _SPARE_DEATHS:
            logger.warning("The driver of %s died.", entry.folder)
            return self._save(again.but(deaths=entry.deaths + 1))
        return self._close(entry)

    def _held_back(self, entry: Entry, labels: Mapping[str, Mapping[str, str]]) -> str | None:
        """`labels` are those of each entry, by its folder. A run that is not among them is waited for by the driver."""
        if time.time() < self._paused_until.get(entry.storage, 0):
            return "waiting for its storage, which the head does not reach"
        awaited = (labels[folder] for folder in entry.awaits if folder in labels and folder != entry.folder)
        if not self._needs_no_room(entry) and (first := next(awaited, None)):
            return f"waiting for run {first['run']} ({first['name']})"
        return None

    def _needs_no_room(self, entry: Entry) -> bool:
        return entry.closing or not self._fallen.isdisjoint(entry.awaits)

    def _start(self, entry: Entry) -> None:
        try:
            packages = [self._spool.package(uri) for uri in entry.packages]
        except FileNotFoundError:
            logger.warning("The code of %s is gone from the queue. Resume that run.", entry.folder)
            self._drop(entry, succeeded=False)
            return
        self._save(entry := entry.but(begun=True))
        try:
            self._head.start(entry, packages)
        except RaykilnError as error:  # The next turn tries again, and Ray takes an id only once.
            logger.warning("Ray did not take %s yet: %s", entry.folder, error)
            time.sleep(_TURN_SECONDS)

    def _publish(self, reasons: dict[str, str], turns: Turns, scales: bool) -> None:
        board = Board(reasons={name: reasons.get(name) for name in self.entries}, job_number=self._job_number)
        if board != self._board:
            self._head.show(board)
            self._board = board
        if time.monotonic() - self._stood_in_at > _STAND_IN_SECONDS:
            wanting = [ticket for _, ticket, _ in turns.waiting if scales]
            self._head.stand_in([self.entries[name] for name in reasons], wanting)
            self._stood_in_at = time.monotonic()

    def _save(self, entry: Entry) -> None:
        self._spool.save(entry)
        self.entries[entry.name] = entry

    def _close(self, entry: Entry) -> None:
        self._save(entry.but(closing=True, restarts=entry.restarts + 1))

    def _drop(self, entry: Entry, *, succeeded: bool) -> None:
        self._spool.remove(entry)
        self._head.forget(entry)
        del self.entries[entry.name]
        self._spool.keep_packages_of(self.entries.values())
        awaited = {folder for each in self.entries.values() for folder in each.awaits}
        self._fallen = (self._fallen | (set() if succeeded else {entry.folder})) & awaited


def serve(gcs_address: str, job_number: int | None) -> None:
    """As a Ray job it ends once it has been idle for a while. It ends at once if the head has a dispatcher."""
    (folder := spool_folder(gcs_address)).mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", fallback_to_soft=False, timeout=-1 if job_number is None else 0).acquire()
    except Timeout:
        return
    with lock:
        head = Head(gcs_address)
        while not head.is_up():
            time.sleep(_POLL_SECONDS)
        dispatcher = Dispatcher(Spool(Store(folder), users_token()), head, job_number)
        turned_at, busy_at = 0.0, time.monotonic()
        while job_number is None or time.monotonic() - busy_at < _IDLE_SECONDS:
            try:
                if dispatcher.take_in() or time.monotonic() - turned_at > _TURN_SECONDS:
                    dispatcher.turn()
                    turned_at = time.monotonic()
            except Exception:  # As when the head's disk is full, or Ray is slow. The waiting jobs must outlast that.
                logger.exception("The queue tries again.")
                time.sleep(5)
            busy_at = time.monotonic() if dispatcher.entries else busy_at
            time.sleep(_POLL_SECONDS)


def _address_in(file: Path) -> str:
    """Ray writes it once the head is up."""
    while not (file.exists() and (address := file.read_text().strip())):
        time.sleep(_POLL_SECONDS)
    return address


def _end_with_the_head() -> None:
    sys.stdin.read()  # The head holds the other end open.
    os._exit(0)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s Raykiln's queue: %(message)s")
    if sys.argv[1] == "--job":
        serve(os.environ["RAY_ADDRESS"], int(sys.argv[2]))
    else:
        threading.Thread(target=_end_with_the_head, daemon=True).start()
        serve(_address_in(Path(sys.argv[1])), None)
