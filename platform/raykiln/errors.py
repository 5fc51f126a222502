"""The errors that Raykiln raises on purpose. The command line prints them without a traceback."""

import difflib
import importlib.util
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass

_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|std::bad_alloc"
    r"|(CUDA error|CUDA driver error|\[CUDA\]): out of memory|CU[A-Z]+_STATUS_ALLOC_FAILED"
    r"|Cuda failure (2 )?'out of memory'|Failed to CUDA calloc"  # NCCL's
)
# An illegal address, a misaligned one and a failed assertion are left out: a bug gives those at every attempt.
_HARDWARE_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink) error|over nvlink or a hardware error|unspecified launch failure"
    r"|the launch timed out|device\(s\) is/are busy or unavailable|system not yet initialized|GPU is lost"
    r"|CUDA (error: )?unknown error"
)


class RaykilnError(Exception):
    """Something went wrong, and the message says what."""

    exit_code = 1


@dataclass(frozen=True)
class Problem:
    """One mistake in the input."""

    message: str
    key: str = ""
    """The dotted job key at fault, if there is one."""
    place: str = ""
    """Where that key was written, as `file:line`."""

    def __str__(self) -> str:
        prefix = " ".join(part for part in (self.place, self.key) if part)
        return f"{prefix}: {self.message}" if prefix else self.message


class UnknownKey(Problem):
    """The job has no setting of this name."""


class InputError(RaykilnError):
    """The job, its data or the command was wrong. Never retried."""

    exit_code = 2

    def __init__(self, *problems: Problem | str) -> None:
        self.problems = tuple(Problem(each) if isinstance(each, str) else each for each in problems)
        super().__init__(*self.problems)

    @classmethod
    def at(cls, key: str, message: str) -> "InputError":
        return cls(Problem(message, key))

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class DamagedFile(InputError, ValueError):
    """A file that Raykiln wrote is no longer what it was."""


class ServiceError(RaykilnError):
    """Ray, MLflow or the hub did not start, or did not answer as it should."""


class StorageError(RaykilnError, OSError):
    """The run storage or the cache refused a request, or is full. Only `StorageUnavailable` is retried."""


class StorageUnavailable(StorageError):
    """The storage's server did not answer, or asked for another try. The driver waits, and starts a new attempt."""


class TrainingError(RaykilnError):
    """Training failed in a way that another attempt would repeat."""


class Diverged(TrainingError):
    """The loss or the weights are no longer finite."""


class WorkerLost(RaykilnError):
    """A worker or its node went away. The driver tries again from the last checkpoint."""

    def __init__(self, *args: object, died: bool = False) -> None:
        super().__init__(*args)
        self.died = died
        """Whether a process is known to have died. One that only fell silent, or never started, may be alive."""


class HardwareFault(WorkerLost):
    """A GPU or its driver failed. A new process gets a new CUDA context, and perhaps another GPU."""


class WorkersNotPlaced(RaykilnError):
    """The cluster had no room for the workers in time. The driver goes back to waiting."""


class Stopped(Exception):
    """A kind raises this once it has saved its state in answer to a stop request."""


def out_of_memory(advice: str) -> TrainingError:
    return TrainingError(f"A worker ran out of memory. {advice}")


def is_out_of_memory(error: BaseException) -> bool:
    """Python, Ray, torch and each of CUDA's libraries have their own way to say it."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None)
    )


def hardware_fault(message: str, gpu: str | None = None) -> HardwareFault | None:
    """The fault that torch's or NCCL's message tells of, if any. `gpu` names it, where it is another host's."""
    if found := _HARDWARE_FAULT.search(message):
        gpu = gpu or f"a GPU on {socket.gethostname()}"
        return HardwareFault(f"{gpu} failed ({found[0]})")
    return None


def require_extra(subject: object, extra: str, *modules: str) -> None:
    """That these modules, which an extra of Raykiln brings, are installed. It imports none."""
    if missing := [each for each in modules if importlib.util.find_spec(each) is None]:
        advice = f"Run pip install 'PATH[{extra}]', where PATH is Raykiln's checkout or wheel."
        raise InputError(f"{subject} needs the package {missing[0]}, which is not installed. {advice}")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The one of `choices` that `word` is most likely a misspelling of, or None if none is near."""
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1)), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them when none is near."""
    names = list(choices)
    if near := nearest(word, names):
        return f"Did you mean {near}?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def nearest_multiples(number: int, unit: int) -> str:
    below = number - number % unit
    return " or ".join(str(each) for each in (below, below + unit) if each)
