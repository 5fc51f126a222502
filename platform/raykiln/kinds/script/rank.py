"""One rank's program: start it under its guard, collect what it prints and logs, and end it."""

import codecs
import contextlib
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from raykiln.errors import InputError
from raykiln.kinds.script.output import Lines
from raykiln.script_log import FILE_VARIABLE

_MOST_WAITING = 256
"""Pieces of output. A program that prints faster than the log takes it has to wait."""
_DRAIN_SECONDS = 5.0


@dataclass(frozen=True)
class News:
    """What a rank has done since it was last asked."""

    rank: int
    lines: list[str]
    records: list[bytes]
    """Lines of JSON, from `raykiln.log` and from MLflow's client."""
    code: int | None
    """Its exit code, or minus the signal that ended it. It comes with the last of the lines and records."""
    frozen_seconds: float


class Rank:
    def __init__(
        self,
        number: int,
        words: Sequence[str],
        variables: Mapping[str, str],
        folder: Path,
        scratch: Sequence[Path],
        attended: bool,
    ) -> None:
        """An `attended` program has the user's terminal too, so that its debugger works."""
        self.number, self._folder, self._attended = number, folder, attended
        self._code: int | None = None
        self._thawed_at, self._unread = time.monotonic(), b""
        self._records = open(variables[FILE_VARIABLE], "a+b", buffering=0)  # noqa: SIM115
        self._lines: queue.Queue[list[str]] = queue.Queue(_MOST_WAITING)
        self._guard, theirs = multiprocessing.Pipe()
        with theirs:
            self._starter = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), str(theirs.fileno())],
                stdin=None if attended else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._program = words[0]
        self._guard.send((list(words), dict(variables), str(folder), list(map(str, scratch))))

    def require_started(self) -> None:
        if isinstance(answer := self._guard.recv(), OSError):
            missing = isinstance(answer, FileNotFoundError) and not (self._folder / self._program).exists()
            place = f"on {os.uname().nodename}"
            if missing:
                advice = "Install it there, add its package to env.pip, or give its full path."
                raise InputError.at("command", f"there is no program {self._program} {place}. {advice}")
            advice = "Check its #! line, or put the program that runs it in front, such as python or bash."
            raise InputError.at("command", f"{self._program} cannot be run {place}: {answer.strerror}. {advice}")
        self._pid: int = answer

    def news(self) -> News:
        if self._code is None and self._guard.poll():
            self._code, self._ended_at = self._exit_code(), time.monotonic()
        is_over = self._code is not None and (
            not self._reader.is_alive() or time.monotonic() - self._ended_at > _DRAIN_SECONDS
        )
        lines = [line for _ in range(self._lines.qsize()) for line in self._lines.get()]
        *records, self._unread = (self._unread + self._records.readall()).split(b"\n")
        lines = list(map(self._with_users_paths, lines))
        return News(self.number, lines, records, self._code if is_over else None, self._frozen_seconds())

    def end_within(self, seconds: float) -> None:
        """SIGTERM now, and SIGKILL then."""
        with contextlib.suppress(OSError):
            self._guard.send(seconds)

    def files_being_written(self) -> set[str]:
        paths = set()
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                paths |= {each.path for each in process.open_files() if each.mode != "r"}
        return paths

    def close(self) -> None:
        """Returns once nothing of the program is left."""
        self.end_within(0)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._reader.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self._lines.get(timeout=0.01)
        self._records.close()
        self._starter.wait()

    def release(self) -> None:
        """The guard then removes the scratch folders."""
        with self._guard, contextlib.suppress(OSError, EOFError):
            self._guard.send(None)
            while self._guard.poll(60):
                self._guard.recv()

    def _with_users_paths(self, text: str) -> str:
        """A traceback then names train.py, and not a copy that will be gone."""
        return text.replace(f"{self._folder}/", "")

    def _exit_code(self) -> int:
        try:
            return int(self._guard.recv())
        except (EOFError, OSError):  # Someone killed the guard.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            return -signal.SIGKILL

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._code is None:
                program = psutil.Process(self._pid)
                return [program, *program.children(recursive=True)]
        return []

    def _frozen_seconds(self) -> float:
        is_frozen = False
        with contextlib.suppress(psutil.Error):
            is_frozen = self._code is None and psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        if not is_frozen:
            self._thawed_at = time.monotonic()
        return time.monotonic() - self._thawed_at

    def _read(self) -> None:
        assert self._starter.stdout is not None
        decoder, lines = codecs.getincrementaldecoder("utf-8")(errors="replace"), Lines()
        with self._starter.stdout as pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                text = decoder.decode(data)
                if self._attended:
                    with contextlib.suppress(OSError, ValueError):
                        print(self._with_users_paths(text), end="", file=sys.stderr, flush=True)
                if ended := lines.feed(text):
                    self._lines.put(ended)
        self._lines.put(lines.feed(decoder.decode(b"", final=True)) + lines.rest())
