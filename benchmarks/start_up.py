"""How long a tiny LLM job on two workers takes to its first step on a warm cluster, over importing torch and DeepSpeed.

python benchmarks/start_up.py [command] [call] [restart] [trial] [--rounds N] [--timeline], on an idle machine.
A first job, which is not timed, puts the data in the cache and has Python store its bytecode.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

import raykiln
from raykiln.offline import SWITCHES
from raykiln.runs.journal import JournalReader
from raykiln.services.embedded import Embedded
from raykiln.storage.store import Store

JOB = {
    "kind": "llm.pretrain",
    "resources": {"workers": 2},
    "data": {"files": "stdlib:os.py", "tokenizer": "bytes"},
    "model": {"layers": 1, "heads": 2, "width": 32, "context": 32},
    "train": {"steps": 1, "batch": 4},
}
PEERS = {
    "import torch, deepspeed": "import torch, deepspeed",
    # DeepSpeed imports MLflow if it is installed.
    "the same without MLflow": "import sys; sys.modules['mlflow'] = None; import torch, deepspeed",
}
Found = TypeVar("Found")
Span = tuple[float, float]


def seconds_to_run(code: str) -> float:
    """Without the interpreter's exit."""
    started, command = time.time(), [sys.executable, "-c", f"{code}; import time; print(time.time())"]
    return float(subprocess.check_output(command, env=os.environ | SWITCHES).split()[-1]) - started


def once(find: Callable[[], Found | None]) -> Found:
    deadline = time.monotonic() + 300
    while not (found := find()):
        assert time.monotonic() < deadline, "The job got no further."
        time.sleep(0.25)
    return found


def first_step(run: raykiln.Run, after: float = 0.0) -> float:
    """When the run's first step after that time ended."""
    reader = JournalReader(Store(Path(run.dir, "metrics")))
    return once(lambda: [e.time for e in reader.new_entries() if "train/loss" in e.metrics and e.time > after])[0]


def command() -> Span:
    """From `raykiln submit`, with its own imports."""
    (path := Path(os.environ["RAYKILN_HOME"], "job.yaml")).write_text(json.dumps(JOB))
    started = time.time()
    printed = subprocess.check_output([sys.executable, "-m", "raykiln", "submit", path, "--json"])
    return started, first_step(raykiln.open_run(json.loads(printed)["id"]))


def call() -> Span:
    """From `raykiln.submit`."""
    return time.time(), first_step(raykiln.submit(JOB))


def restart() -> Span:
    """From the kill of a worker."""
    first_step(run := raykiln.submit(JOB, ["train.steps=1000000", "train.compile=false"]))
    next(each for each in psutil.Process().children(recursive=True) if "RayTrainWorker" in title(each)).kill()
    killed = time.time()
    attempts = once(lambda: run.refresh().record.attempts[1:])
    span = killed, first_step(run, after=attempts[0].queued_at)
    run.stop(now=True)
    return span


def trial() -> Span:
    """From one trial's step to that of the next."""
    sweep = raykiln.tune(JOB, ["optimizer.lr=grid(1e-3,1e-4)", "tune.concurrency=1"])
    first, second = sorted(first_step(run) for _, run in sweep.trials())
    return first, second


def title(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        words = [word for word in process.cmdline() if word not in (sys.executable, "-m", "-u")]
        return Path(words[0]).name if words else ""
    return ""


@contextlib.contextmanager
def sampling(samples: list[tuple[float, int, str, float]]) -> Iterator[None]:
    """Adds the time, id, title and CPU seconds of each process below this one, ten times a second."""
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    samples.append((time.time(), process.pid, title(process), sum(process.cpu_times()[:2])))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def print_timeline(samples: list[tuple[float, int, str, float]], span: Span) -> None:
    """A row for each process that used the CPU, and a mark for each quarter of a second."""
    start, end = span
    for pid in dict.fromkeys(pid for _, pid, _, _ in samples):
        own = [(at, name, cpu) for at, each, name, cpu in samples if each == pid and name and at <= end]
        used, before = [0.0] * (int(4 * (end - start)) + 1), own[0][2] if own and own[0][0] < start + 0.2 else 0.0
        for at, _, cpu in own:
            if at >= start:
                used[int(4 * (at - start))] += cpu - before
            before = cpu
        if sum(used) >= 0.1:
            marks = "".join("#" if cpu > 0.15 else "+" if cpu > 0.03 else "." for cpu in used)
            print(f"  {own[-1][1][:32]:32} {sum(used):4.1f} s  {marks}")


def main() -> None:
    starts = {each.__name__: each for each in (command, call, restart, trial)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starts", nargs="*", default=list(starts), help=", ".join(starts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timeline", action="store_true", help="show each process's use of the CPU, which takes some")
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {name: [] for name in (*PEERS, *options.starts)}
    raykiln.up(cpus=2)
    try:
        call()
        for _ in range(options.rounds):
            for name in seconds:
                once(lambda: not Embedded().jobs().active_jobs())
                if name in PEERS:
                    seconds[name].append(seconds_to_run(PEERS[name]))
                    continue
                samples: list[tuple[float, int, str, float]] = []
                with sampling(samples) if options.timeline else contextlib.nullcontext():
                    started, ended = starts[name]()
                seconds[name].append(ended - started)
                if options.timeline:
                    print(f"{name}: {ended - started:.1f} s from {started:.2f}")
                    print_timeline(samples, (started, ended))
    finally:
        raykiln.down()
    for name, each in seconds.items():
        print(f"{name}: {statistics.median(each):.1f} s")
        for peer in PEERS if name in starts else ():
            ratios = ", ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(each, seconds[peer], strict=True))
            print(f"  over {peer}: {ratios}")


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as home:
        os.environ["RAYKILN_HOME"] = home
        main()
