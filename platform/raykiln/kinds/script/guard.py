"""Stands between a worker and one rank's program, so that nothing the program starts outlives the worker.

It is run by its path, with a socket to the worker. From that it reads its order, and later the seconds in which the
program must end. It answers with the program's process id, and then its exit code. When the socket closes, as it
does when the worker is killed, it kills all that is left and removes the node's scratch folders.
"""

import contextlib
import ctypes
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import psutil

_SET_CHILD_SUBREAPER = 36
_LOOK_SECONDS = 0.05
_LEFTOVER_SECONDS = 2.0
"""For what still runs after the program has ended by itself."""


def main(descriptor: str) -> None:
    # Ray kills a worker's own children and its process group, which would leave no one to clean up.
    if os.fork():
        os._exit(0)
    os.setsid()
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans come here, even from another session.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler is not passed on to the program.
    worker = Connection(int(descriptor))
    words, variables, folder, scratch = worker.recv()
    try:
        with contextlib.suppress(EOFError, OSError):
            try:
                program = subprocess.Popen(words, env=variables, cwd=folder, start_new_session=True)
            except OSError as error:
                worker.send(error)
            else:
                worker.send(program.pid)
                worker.send(_watch(program.pid, worker))
            for stream in (1, 2):
                os.close(stream)
            while worker.recv() is not None:
                pass
    finally:
        while _reap({}):
            _kill_all()
            time.sleep(_LOOK_SECONDS)
        for path in scratch:
            shutil.rmtree(path, ignore_errors=True)
    os._exit(0)


def _watch(program: int, worker: Connection) -> int:
    """Its exit code, once it and all that it started have ended."""
    codes: dict[int, int] = {}
    deadline, warned = math.inf, set[int]()
    while _reap(codes):
        if program in codes and deadline == math.inf:
            deadline = time.monotonic() + _LEFTOVER_SECONDS
        if time.monotonic() >= deadline:
            _kill_all()
        elif deadline < math.inf:
            # A process is told only once its parent has gone. A DataLoader's workers must outlive a trainer that is
            # saving its state, and a trainer under a shell must hear of the stop all the same.
            for pid in {child.pid for child in psutil.Process().children()} - warned:
                os.kill(pid, signal.SIGTERM)
                warned.add(pid)
        if select.select([worker], [], [], _LOOK_SECONDS)[0]:
            deadline = min(deadline, time.monotonic() + (worker.recv() or 0))
    return codes[program]


def _reap(codes: dict[int, int]) -> bool:
    """Whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _kill_all() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
