"""Wait for a storage server that is away.

A server that has answered this process is waited for. One that has not may be at a wrong address, so that
fails in seconds.
"""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

from raykiln.errors import StorageError, StorageUnavailable

T = TypeVar("T")
Item = TypeVar("Item")

logger = logging.getLogger(__name__)

LONG_SECONDS = 12 * 60.0
"""Below the half hour that workers wait for each other."""
START_SECONDS = 60.0
"""For a process's first call, where another has reached the server. Not long, as this node may have no way to it."""
BRIEF_SECONDS = 2.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
_NOTICE_SECONDS = 10.0

_limit: ContextVar[float | None] = ContextVar("limit", default=None)
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


@contextlib.contextmanager
def waiting_up_to(seconds: float) -> Iterator[None]:
    """Sets how long each of this thread's calls waits, whether or not the server has answered before."""
    token = _limit.set(seconds)
    try:
        yield
    finally:
        _limit.reset(token)


@contextlib.contextmanager
def polling() -> Iterator[None]:
    """For a call that is soon made again: one try, unless the caller has set a wait. A fault ends the block."""
    with contextlib.suppress(StorageError), waiting_up_to(_limit.get() or 0):
        yield


def side_by_side(work: Callable[[Item], T], items: Iterable[Item], at_once: int) -> list[T]:
    """The results in order. An item is taken only when a thread is free. A fault or Ctrl-C ends the threads' waits."""
    abandoned, futures, going = _abandoned.get() or threading.Event(), [], set[Future[T]]()
    with ThreadPoolExecutor(at_once) as pool:
        try:
            for item in items:
                if len(going) == at_once:
                    done, going = wait(going, return_when=FIRST_COMPLETED)
                    for each in done:
                        each.result()
                (context := copy_context()).run(_abandoned.set, abandoned)
                futures.append(pool.submit(context.run, work, item))
                going.add(futures[-1])
            return [each.result() for each in futures]
        except BaseException:
            abandoned.set()
            raise


@dataclass
class Server:
    """What this process has seen of one. Its threads share this without a lock, as a stale field costs one try."""

    answered: bool = False
    down_since: float | None = None
    last_outage: tuple[float, float] | None = None
    """When it began and ended, by the wall clock."""
    _no_polls_until: float = 0.0
    _announced: bool = False

    def call(self, request: Callable[[], T]) -> T:
        """Repeat `request` while it raises StorageUnavailable. Calls inside it wait only briefly."""
        limit, began, pause = _limit.get(), time.monotonic(), _FIRST_PAUSE_SECONDS
        if limit == 0 and began < self._no_polls_until:
            raise StorageUnavailable("The storage did not answer a moment ago.")
        while True:
            tried_at = time.monotonic()
            try:
                with waiting_up_to(BRIEF_SECONDS if limit is None else min(limit, BRIEF_SECONDS)):
                    return request()
            except StorageUnavailable as error:
                now, self.down_since = time.monotonic(), self.down_since or time.time()
                # Where packets vanish, each try takes a time-out, which a training loop must not pay at every step.
                self._no_polls_until = now + 10 * (now - tried_at)
                allowed = (LONG_SECONDS if self.answered else BRIEF_SECONDS) if limit is None else limit
                if (abandoned := _abandoned.get()) and abandoned.is_set():
                    raise
                if now - began >= allowed:
                    if allowed < LONG_SECONDS:
                        raise
                    self.answered = False  # Else each call on the way out would wait as long again.
                    raise StorageUnavailable(f"{error} It was tried for {allowed / 60:g} minutes.") from None
                if now - began >= _NOTICE_SECONDS and not self._announced:
                    self._announced = True
                    logger.warning("%s Trying again for up to %g min.", error, allowed / 60)
            # At random, so that a job's workers do not all come back at one moment.
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def note_answer(self) -> None:
        if began := self.down_since:
            self.last_outage = (began, time.time())
        if self._announced:
            logger.warning("The storage answers again.")
        self.answered, self.down_since, self._no_polls_until, self._announced = True, None, 0.0, False
