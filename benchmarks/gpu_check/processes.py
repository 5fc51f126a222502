"""Run parts in child processes, under time limits. A CUDA error spoils its process for good, and a kernel can hang."""

import contextlib
import faulthandler
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import Any

Outcome = dict[str, Any]
"""`passed` and `seconds`, with the part's `figures`, or with an `error` and the end of the child's `output`."""

_OUTPUT_CHARACTERS = 6000


@dataclass(frozen=True)
class Part:
    name: str
    function: str
    """As `module:name`, so that only the child imports torch. It returns its figures, and raises if it fails."""
    seconds: float
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    lanes: Mapping[str, Sequence[Part]]
    """The parts of each process, by its name. The processes run side by side, and last from one stage to the next."""
    ends_by: float
    """Seconds from the start of the whole, so that hangs leave time for the later stages."""


class Child:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=variables,
                start_new_session=True,
            )

    def call(self, part: Part, seconds: float) -> Outcome:
        self._output.truncate(0)
        try:
            self._pipe.send((part.function, part.arguments, seconds))
            in_time = self._pipe.poll(seconds)
            outcome = self._pipe.recv() if in_time else {"error": f"It was ended after {seconds:.0f} s."}
        except (EOFError, OSError):
            self.kill()
            outcome = {"error": f"Its process died, with the code {self._process.returncode}."}
        if "error" in outcome:
            self._output.seek(0)
            outcome["output"] = self._output.read()[-_OUTPUT_CHARACTERS:]
        return outcome

    def kill(self) -> None:
        """With its group, which has the compiler's workers."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may never end.
                self._process.wait(5)

    def close(self) -> None:
        self.kill()
        self._pipe.close()
        self._output.close()


class Supervisor:
    """A process takes one part after another until one fails, and a new one takes the rest."""

    def __init__(self, variables: Mapping[str, str], report: Callable[[str, Outcome], None], started: float) -> None:
        self._variables, self._report, self._started = variables, report, started
        self._children: dict[str, Child] = {}
        self._interrupted = False

    def run(self, stages: Sequence[Stage], at_once: int) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                for index, stage in enumerate(stages):
                    later = {name for each in stages[index + 1 :] for name in each.lanes}
                    lanes = [pool.submit(self._run_lane, name, stage, name in later) for name in stage.lanes]
                    for lane in lanes:
                        lane.result()
            except BaseException:
                self._interrupted = True
                for child in list(self._children.values()):
                    child.kill()
                raise

    def _run_lane(self, name: str, stage: Stage, keep: bool) -> None:
        for part in stage.lanes[name]:
            began = time.monotonic()
            if self._interrupted:
                break
            if (seconds := min(part.seconds, self._started + stage.ends_by - began)) <= 0:
                outcome: Outcome = {"error": "It was not run, as the parts before it had used up the time."}
            else:
                self._children[name] = self._children.get(name) or Child(self._variables)
                outcome = self._children[name].call(part, seconds)
                if "error" in outcome:
                    self._children.pop(name).close()
            ended = {"passed": "error" not in outcome, "seconds": round(time.monotonic() - began, 1)}
            self._report(part.name, ended | outcome)
        if name in self._children and (self._interrupted or not keep):
            self._children.pop(name).close()


def _serve(pipe: Connection) -> None:
    faulthandler.enable()
    while True:
        function, arguments, seconds = pipe.recv()
        faulthandler.dump_traceback_later(0.9 * seconds)  # So that the output says where it hung.
        try:
            outcome = {"figures": pkgutil.resolve_name(function)(**arguments)}
        except Exception as error:
            traceback.print_exc()
            outcome = {"error": f"{type(error).__name__}: {error}"}
        faulthandler.cancel_dump_traceback_later()
        pipe.send(outcome)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
