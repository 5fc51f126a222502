"""The driver's hold on its run: the lease, and the record that only the lease's holder may write."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from raykiln.cluster.environment import secret_values
from raykiln.errors import RaykilnError, Stopped, StorageUnavailable
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import AttemptRecord, Record, Status
from raykiln.runs.staged import Staged
from raykiln.spec.secrets import mask, secret_names
from raykiln.storage.outages import LONG_SECONDS, waiting_up_to
from raykiln.tracking import notices

logger = logging.getLogger("raykiln.driver")

UNRECORDED = "Raykiln could not record that the run "
"""Starts a line in the Ray job's own log, which the client looks for."""

_RENEW_SECONDS = 5.0
_RESERVE_FILE, _RESERVE_BYTES = "reserve", 1 << 18
_LAST_WORD_TRIES = 5


class RecordWriter:
    def __init__(self, folder: RunFolder, give_up: Callable[[], NoReturn]) -> None:
        """`give_up` is called, in any thread, once another driver owns the run."""
        self.folder, self.record, self._give_up = folder, folder.record(), give_up
        self._job = folder.job_document().values
        self._secrets = secret_values(secret_names(self._job), os.environ)
        self._notices: list[notices.Notice] = []
        self.staged = Staged.of(folder)
        self.running_since: float | None = None
        """When it first wrote the status `running`, by the monotonic clock. The time limit counts from there."""
        self._changing = threading.RLock()
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewing.start()

    @property
    def number(self) -> int:
        return self.record.attempts[-1].number

    def mask(self, text: str) -> str:
        return mask(self.staged.as_users(text) if self.staged else text, self._secrets)

    def reserve_room(self) -> None:
        """Given back at the end, so that even a full disk takes the record that says it is full."""
        if not self.folder.store.remote:
            self.folder.control.write(_RESERVE_FILE, os.urandom(_RESERVE_BYTES), durable=False)

    def set(self, **changes: Any) -> None:
        self.change(lambda record: record.but(**changes))

    def change(self, change: Callable[[Record], Record]) -> None:
        with self._changing:
            # The job's thread may still be going when the main thread has ended the run.
            if self.record.active and (changed := change(self.record)) != self.record:
                # Another driver may take the run during an outage, so a write that has waited looks again.
                self.folder.store.retry_together(lambda: self._write(changed))
                self.record = changed
                if changed.status == "running":
                    self.running_since = self.running_since or time.monotonic()

    def await_storage(self) -> bool:
        """Whether it answers, within the time of another long wait."""
        with contextlib.suppress(StorageUnavailable), waiting_up_to(LONG_SECONDS):
            self.folder.leases.newest()
            return True
        return False

    def open_next_attempt(self, cause: str) -> None:
        logger.warning("Attempt %d ended: %s.", self.number, cause)
        with self._changing:
            now, following = time.time(), self.number + 1
            self._hold_lease()  # This waits for the storage, where a look for a stop request would not.
            if self.folder.stop_request() or not self.folder.leases.claim(following):
                raise Stopped
            ended = self.record.with_attempt(ended_at=now, outcome=cause).attempts
            self.record = self.record.but(attempts=[*ended, AttemptRecord(number=following, queued_at=now)])
            self.set(status="queued", reason=f"restarting: {cause}")
            if self.record.active:
                self._notify(self.record.but(reason=self.mask(cause)), notices.RESTARTED)

    def announce_takeover(self) -> None:
        """For a new driver, which has used a retry only if it follows a dead one."""
        if self.record.retries_used:
            logger.warning("Attempt %d ended: %s.", self.record.attempts[-2].number, self.record.attempts[-2].outcome)
            self._notify(self.record, notices.RESTARTED)

    def end(self, status: Status, reason: str | None, **changes: Any) -> None:
        words, now = f"{status}: {reason}" if reason else f"{status}.", time.time()
        was_active = self.record.active

        def ended(record: Record) -> Record:
            return record.ended(status, reason and self.mask(reason), now, **changes)

        with contextlib.suppress(OSError):
            self.folder.control.remove(_RESERVE_FILE)
        logger.info("The run %s", words)
        for tries in range(_LAST_WORD_TRIES):
            with contextlib.suppress(OSError):
                self.change(ended)
                break
            time.sleep(tries / 2)
        else:
            logger.error("%s%s", UNRECORDED, words.partition("\n")[0])
        if was_active:  # Also if the storage is gone, when the notice may be all that tells of the end.
            self._notify(ended(self.record), status)
            deadline = time.monotonic() + notices.WAIT_SECONDS
            for notice in self._notices:
                notice.wait(deadline - time.monotonic())

    def release(self) -> None:
        """A lease that lapses tells `status` that the record is out of date, so only a closed run's is released."""
        with self._changing, contextlib.suppress(OSError):
            self._released.set()
            if not self.record.active:
                self.folder.leases.release(self.number)
        self._renewing.join()

    def _notify(self, record: Record, event: str) -> None:
        self._notices.append(notices.send_notice(self.folder, record, event, job=self._job))

    def _write(self, record: Record) -> None:
        self._hold_lease()
        self.folder.write_record(record)

    def _hold_lease(self) -> None:
        if not self.folder.leases.renew(self.number):
            self._give_up()

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with self._changing, contextlib.suppress(OSError, RaykilnError):
                if not self._released.is_set():
                    self._hold_lease()
