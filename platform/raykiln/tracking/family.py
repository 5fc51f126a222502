"""The mirrors of a run and of its child runs. A fault of one holds up no other."""

import contextlib
import threading
import time
from collections.abc import Iterator

from raykiln.errors import ServiceError
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record, Submission
from raykiln.tracking.artifacts import Uploads
from raykiln.tracking.links import without_password
from raykiln.tracking.mirror import Mirror, note_fault
from raykiln.tracking.server import Deleted, Fault, NoAnswer, Server

_POLL_SECONDS = 0.1
_DELETED_SECONDS = 60.0
"""How often to look whether a deleted run is back."""
_REMOTE_NOTE_SECONDS = 30.0
_TRIES_AFTER_THE_END = 3
_STALLED_SECONDS = 10.0


class Family:
    def __init__(self, folder: RunFolder, submission: Submission, tracking_uri: str) -> None:
        self._folder, self._submission, self._uri = folder, submission, tracking_uri
        self._mirrors: dict[RunFolder, Mirror] = {}
        self._complete: dict[RunFolder, Record] = {}
        self._noted: dict[RunFolder, float] = {}
        self._deleted: dict[RunFolder, float] = {}
        """When MLflow last said so."""

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """A thread sends the artifacts, as a store that does not answer holds a call for minutes."""
        ended = threading.Event()

        def upload() -> None:
            while not ended.wait(_POLL_SECONDS):
                for uploads in self._uploads():
                    uploads.send()

        # Both threads set MLflow's variables for each call. In here, neither changes them under the other.
        with Server.of(self._folder, self._uri).settings():
            threading.Thread(target=upload, daemon=True).start()
            try:
                yield
            finally:
                ended.set()

    def send(self) -> bool:
        """Send all but the artifacts. False if another try might get more through."""
        return self._send_each([self._folder, *self._folder.children()])

    def finish(self) -> None:
        """What is still missing after this is noted in the folders, and left to `raykiln sync`."""
        self._deleted.clear()
        for _ in range(_TRIES_AFTER_THE_END):
            for uploads in self._uploads():
                uploads.retry_now()
            # The second round adds the log's last lines, and the third notes that they arrived.
            rounds = (self._wait_for_uploads() and self._send_each(list(self._mirrors)) for _ in range(2))
            if (
                self.send()
                and all(rounds)
                and not any(run.state().active for run in set(self._mirrors) - {self._folder})
            ):
                return
            time.sleep(1)
        for run, mirror in self._mirrors.items():
            if mirror.uploads and mirror.uploads.left and not run.mirror_state().error:
                stalled = Fault("it has the metrics and the status, but the store of its artifacts does not answer")
                note_fault(run, mirror.uploads.fault() or stalled)

    def _send_each(self, runs: list[RunFolder]) -> bool:
        whole = True
        for run in runs:
            fault = self._send(run)
            whole &= fault is None or isinstance(fault, Deleted)
            if _blocks_the_rest(fault, run, self._folder):
                break
        return whole

    def _send(self, run: RunFolder) -> Fault | None:
        record = true_record(run)
        # A child that was resumed on its own has a follower of its own.
        if record.submission != self._submission if record.active else self._complete.get(run) == record:
            return None
        if run in self._deleted and time.monotonic() < self._deleted[run] + _DELETED_SECONDS:
            return None
        mirror, began = self._mirrors.get(run) or Mirror(run, self._uri), time.time()
        self._mirrors[run] = mirror
        over = not (record.active or run.state().active)  # Until its driver is gone, its log may grow.
        try:
            mirror.send(record)
        except Fault as fault:
            if isinstance(fault, Deleted):
                self._deleted[run] = time.monotonic()
            note_fault(run, fault)
            return fault
        assert mirror.uploads
        done = not mirror.uploads.left
        note_fault(run, mirror.uploads.fault())
        if record.active and began >= self._noted.get(run, 0) + _REMOTE_NOTE_SECONDS * run.store.remote:
            run.note_mirrored(began)
            self._noted[run] = began
        if done and over:
            self._complete[run] = record
            del self._mirrors[run]
        return None

    def _uploads(self) -> list[Uploads]:
        return [uploads for mirror in list(self._mirrors.values()) if (uploads := mirror.uploads)]

    def _wait_for_uploads(self) -> bool:
        """For as long as they make progress. Whether all arrived."""
        fewest, since = None, time.monotonic()
        while untried := sum(uploads.untried for uploads in self._uploads()):
            if untried != fewest:
                fewest, since = untried, time.monotonic()
            if time.monotonic() - since > _STALLED_SECONDS:
                break
            time.sleep(_POLL_SECONDS)
        return not any(uploads.left for uploads in self._uploads())


def sync_family(folder: RunFolder, tracking_uri: str) -> None:
    """Send all that MLflow lacks of a run that has ended, and of its children."""
    faults: dict[RunFolder, Fault] = {}
    for run in (folder, *folder.children()):
        fault = None
        try:
            Mirror(run, tracking_uri).sync(run.state())
        except Fault as error:
            fault = faults[run] = error
        note_fault(run, fault)
        if _blocks_the_rest(fault, run, folder):
            break
    if faults:
        run, fault = next(iter(faults.items()))
        more = f" and {len(faults) - 1:,} more" * (len(faults) > 1)
        behind = f"MLflow at {without_password(tracking_uri)} was not updated for run {run.store.name}{more}"
        raise ServiceError(f"{behind}: {fault.advising('Check that it is up, and sync again.')}")


def _blocks_the_rest(fault: Fault | None, run: RunFolder, parent: RunFolder) -> bool:
    """A child is nested by its parent's id in MLflow. A deleted parent has one."""
    return isinstance(fault, NoAnswer) or bool(fault and run == parent and not run.mirror_state().run_id)


def true_record(folder: RunFolder) -> Record:
    """With a dead driver noticed, but without a live one's `finishing`, which waits for the follower."""
    if (record := folder.record()).active and not (state := folder.state()).active:
        return state
    return record
