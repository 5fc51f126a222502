"""One driver owns a run at a time: the holder of the lease with the highest attempt number."""

import os
import re
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from raykiln.storage.store import Store, open_store

RENEWED_SECONDS = 60.0
"""How long a driver may go without renewing. It also covers the clock difference between machines."""
UNSTARTED_SECONDS = 1800.0
"""How long Ray may take to start a driver, the install of the job's packages included."""
_REMOTE_WRITE_SECONDS = 15.0
"""A bucket charges for each write, so there a lease that is younger than this is only read."""


@dataclass(frozen=True)
class Lease:
    attempt: int
    expires_at: float
    machine: str | None = None
    """With `pid` and `process_start`, lets the driver's own machine see its death at once."""
    pid: int | None = None
    process_start: float | None = None
    place: str | None = None
    """Where it was written. A copy of a run's folder has its lease, but not its driver."""

    @property
    def started(self) -> bool:
        return self.pid is not None

    @property
    def renewed_at(self) -> float | None:
        return self.expires_at - RENEWED_SECONDS if self.started else None

    def awaits_driver(self, attempt: int) -> bool:
        return self.attempt == attempt and not self.started

    def alive(self) -> bool:
        if self.expires_at and self.pid and self.machine and self.machine == machine_id():
            return process_start(self.pid) == self.process_start
        return time.time() < self.expires_at


def process_start(pid: int) -> float | None:
    """Seconds from boot to the start of a live process. This tells it from a later one of the same id."""
    try:
        # The command's name, in brackets, may hold spaces.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, start_ticks = fields[0], fields[19]
    return None if state.decode() == "Z" else int(start_ticks) / os.sysconf("SC_CLK_TCK")


def machine_id() -> str | None:
    """Equal for two processes only if they see the same process ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


@dataclass(frozen=True)
class Leases:
    store: Store

    def newest(self) -> Lease | None:
        lease, (began, ended) = self._stored(), self.store.last_outage() or (0.0, 0.0)
        if lease and lease.started and began < lease.expires_at < time.time() < ended + RENEWED_SECONDS:
            # Its driver could not renew it during the outage, and gets the time to do so.
            return replace(lease, expires_at=ended + RENEWED_SECONDS)
        return lease

    def _stored(self) -> Lease | None:
        if not (names := numbered_files(self.store)):
            return None
        lease = self.store.read_note(names[-1], lambda values: Lease(**values))
        if lease is None or (lease.expires_at and lease.place and self.store.is_copy_of(open_store(lease.place))):
            # Lapsed, not released: a driver that lives mends a damaged lease when it next renews.
            return Lease(int(names[-1].removesuffix(".json")), expires_at=1)
        return lease

    def claim(self, attempt: int) -> bool:
        """Take the run for a driver that is yet to start. Of several who claim one number, one gets it."""
        try:
            self._write(Lease(attempt, time.time() + UNSTARTED_SECONDS), exclusive=True)
        except FileExistsError:
            return False
        return True

    def renew(self, attempt: int) -> bool:
        """Hold the run for this process. False if a later attempt has taken it."""
        return self.store.retry_together(lambda: self._renew(attempt))

    def _renew(self, attempt: int) -> bool:
        newest = self._stored()
        if newest is None or newest.attempt != attempt or not newest.expires_at:
            return False
        lease = Lease(attempt, time.time() + RENEWED_SECONDS, machine_id(), pid := os.getpid(), process_start(pid))
        is_own = replace(lease, expires_at=newest.expires_at, place=newest.place) == newest
        if not (self.store.remote and is_own and lease.expires_at - newest.expires_at < _REMOTE_WRITE_SECONDS):
            self._write(lease)
        return True

    def release(self, attempt: int) -> None:
        self._write(Lease(attempt, expires_at=0))

    def _write(self, lease: Lease, exclusive: bool = False) -> None:
        values = asdict(replace(lease, place=str(self.store)))
        self.store.write_json(f"{lease.attempt:06}.json", values, exclusive=exclusive)


def numbered_files(store: Store) -> list[str]:
    """Those of a folder that has one for each attempt, in order."""
    return [name for name in store.names() if re.fullmatch(r"\d{6}\.json", name)]
