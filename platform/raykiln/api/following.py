"""See runs to their end, and stop them at Ctrl-C."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from raykiln.api.runs import Run, Watcher
from raykiln.client.submission import Notify
from raykiln.driver.local import LocalDriver
from raykiln.runs.folder import INTERRUPTED_BY_USER
from raykiln.services.embedded import Embedded


def using_services(local: bool) -> contextlib.AbstractContextManager[None]:
    """Embedded services that are started inside the block end with it."""
    return contextlib.nullcontext() if local else Embedded().in_use()


def follow(run: Run, notify: Notify, watch: Watcher | None, *, local: bool = False, stored_code: bool = False) -> Run:
    """See a run that was just submitted to its end, and raise if it failed or the user stopped it."""
    cause, interrupted = drive(run, notify, watch, local=local, stored_code=stored_code)
    if interrupted and run.status == "stopped":
        raise KeyboardInterrupt
    return run.raise_if_failed(cause)


def drive(
    run: Run, notify: Notify, watch: Watcher | None, *, local: bool, stored_code: bool
) -> tuple[BaseException | None, bool]:
    """A local run is driven here. Returns the exception that it ended with, and whether the user interrupted it."""

    def look() -> None:
        if watch and run.refresh().record.active:
            watch(run)

    if not local:
        return None, wait_or_stop([run], lambda: run.wait(watch=watch), notify)
    driver = LocalDriver(partial(_say_stopping, notify), look)
    cause = driver.drive(run.folder, stored_code=stored_code)
    run.refresh()
    return cause, bool(driver.interrupts)


def wait_or_stop(runs: Sequence[Run], wait: Callable[[], object], notify: Notify, interrupts: int = 0) -> bool:
    """Call `wait`. Ctrl-C stops the runs in their order, and the wait goes on. Returns whether that happened."""
    while True:
        try:
            if interrupts:
                _say_stopping(notify, interrupts)
                for run in runs:
                    run.stop(now=interrupts > 1, wait=False, reason=INTERRUPTED_BY_USER)
            wait()
            return interrupts > 0
        except KeyboardInterrupt:
            if (interrupts := interrupts + 1) > 2:
                raise


def _say_stopping(notify: Notify, interrupts: int) -> None:
    notify("Stopping now." if interrupts > 1 else "Stopping at a checkpoint. Ctrl-C again stops at once.")
