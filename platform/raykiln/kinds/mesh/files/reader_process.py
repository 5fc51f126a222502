"""Run native readers in a process of their own, as a damaged file can crash them."""

import atexit
import contextlib
import functools
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from raykiln.errors import InputError
from raykiln.kinds.mesh.files.formats import UNREADABLE, BadMesh

Result = TypeVar("Result")

TOO_LARGE = "holds or declares more values than fit in this machine's memory. Check its sizes, or use a larger machine."
_one_at_a_time = threading.Lock()


def in_reader_process(read: Callable[..., Result], *arguments: Any) -> Result:
    """`read(*arguments)`, with any failure as a BadMesh. Paths must be absolute."""
    with _one_at_a_time:
        if _process(os.getpid()).poll() is not None:
            _stop()
        process = _process(os.getpid())
        assert process.stdin and process.stdout
        try:
            pickle.dump((read, arguments), process.stdin)
            process.stdin.flush()
            outcome: Result | Exception = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            code = process.wait()
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            outcome = BadMesh(TOO_LARGE if code == -signal.SIGKILL else f"crashed its reader ({how}). {UNREADABLE}")
        except BaseException:
            _stop()  # Its answer would be taken for the next file's.
            raise
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@functools.cache
def _process(owner: int) -> "subprocess.Popen[bytes]":
    """It is kept, as importing VTK takes a second, and ends with its pipe. A fork of `owner` starts another."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)


@atexit.register
def _stop() -> None:
    if _process.cache_info().currsize:
        with contextlib.suppress(BrokenPipeError), _process(os.getpid()) as process:
            process.kill()
        _process.cache_clear()


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The readers print their remarks.
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), answers, protocol=5)
            answers.flush()


def _outcome(read: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return read(*arguments)
    except (BadMesh, InputError) as error:
        return error
    except MemoryError:
        return BadMesh(TOO_LARGE)
    except Exception as error:  # On a damaged file the readers raise whatever their parser stumbles on.
        return BadMesh(f"cannot be read ({str(error).strip()[:200] or type(error).__name__}). {UNREADABLE}")
