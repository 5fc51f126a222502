"""The Slurm job that this process is the batch step of: the notice that it is about to end, and its requeue."""

import contextlib
import enum
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from typing import Self

from raykiln.errors import InputError, ServiceError

_ASKING_SECONDS = 10


class Notice(enum.Enum):
    """Each value is the reason that the run gives for its stop."""

    TIME_LIMIT = "its Slurm allocation reached its time limit"
    PREEMPTED = "Slurm preempted its job"
    ENDED = "Slurm ended its job"


@dataclass(frozen=True)
class JobState:
    running: bool
    """False once Slurm has begun to end the job, as after `scancel`. Slurm has then decided about a requeue."""
    preempted: bool
    timed_out: bool


def job_id() -> str:
    if "SLURM_JOB_ID" not in os.environ:
        raise InputError("This is no Slurm job. Give the script to `sbatch`.")
    # The plain number of an array's last task stands for the whole array.
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}" if task else os.environ["SLURM_JOB_ID"]


def job_state() -> JobState:
    fields = _ask(
        "squeue", "--noheader", "--states=all", f"--jobs={job_id()}", "--Format=State:30,PreemptTime:30,Reason:60"
    )
    state, preempt_time, reason, *_ = fields.split()
    return JobState(state == "RUNNING", preempt_time not in ("N/A", "None"), reason == "TimeLimit")


def requeue() -> None:
    _ask("scontrol", "requeue", job_id())


def _ask(*command: str) -> str:
    # A user's own settings would filter or reshape the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SLURM_TIME_FORMAT"))}
    try:
        answer = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_ASKING_SECONDS)
    except subprocess.TimeoutExpired:
        raise ServiceError(f"`{' '.join(command)}` got no answer in {_ASKING_SECONDS} s.") from None
    if answer.returncode or not (answer.stdout or command[1] == "requeue"):
        raise ServiceError(f"`{' '.join(command)}` failed: {answer.stderr.strip()}")
    return answer.stdout


def shield_children() -> None:
    """Keep Slurm's SIGTERM from the processes started after this, as Ray would go down before the checkpoint.

    With cgroups, Slurm by default signals only a step's first process. Otherwise it signals all of them. Ray sets its
    own handlers, so the signal cannot be ignored, but a blocked one stays blocked in every child.
    """
    config = _ask("scontrol", "show", "config")
    if "proctrack/cgroup" not in config or re.search(r"SignalChildrenProcesses\s*=\s*yes", config, re.IGNORECASE):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def srun(*words: str) -> list[str]:
    """The command for a step with one task a node, which ends when its standard input does."""
    return ["srun", "--overlap", "--export=ALL", "--ntasks-per-node=1", "--kill-on-bad-exit=0", "--wait=0", *words]


class Notices:
    """Enter it in the main thread, before any other thread or process is started."""

    def __enter__(self) -> Self:
        self._caught: set[int] = set()
        self._first: Notice | None = None
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._caught.add(number))
        shield_children()
        # When a preemption's GraceTime begins, Slurm signals the job's steps but not its script. This step tells.
        command = srun(
            "--nodes=1", "--ntasks=1", f"--nodelist={os.environ['SLURMD_NODENAME']}", "--job-name=notice", "cat"
        )
        self._step = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._step.communicate(timeout=_ASKING_SECONDS)

    def first(self) -> Notice | None:
        signals = self._caught | signal.sigpending()
        if self._first is None and (signals or self._step.poll() == 128 + signal.SIGTERM):
            self._first = Notice.TIME_LIMIT if signal.SIGUSR1 in signals else Notice.ENDED
            with contextlib.suppress(ServiceError):
                if (state := job_state()).preempted or state.timed_out:
                    self._first = Notice.PREEMPTED if state.preempted else Notice.TIME_LIMIT
        return self._first
