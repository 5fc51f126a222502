"""A long queue on the embedded head: the memory of a waiting job, `ls`, a restart of the head, and the order of starts.

python benchmarks/long_queue.py [JOBS], on an idle machine. Each job takes the whole cluster, and a few seconds.
The peer of a waiting job's memory is that of the running job's processes on the head.
"""

import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "support/plugin")]

import raykiln  # noqa: E402
from support.cli import Cli, eventually  # noqa: E402
from support.nodes import kill_all, service  # noqa: E402

JOB = {"kind": "counter", "steps": 1, "resources": {"workers": 2}}
SETTLING_SECONDS = 15


def head_mib(cli: Cli) -> float:
    """Of all its processes, with each shared page counted once."""
    time.sleep(SETTLING_SECONDS)
    sizes = []
    for process in service(cli, "ray").members():
        try:
            sizes.append(process.memory_full_info().pss)
        except psutil.NoSuchProcess:
            continue
    return sum(sizes) / (1 << 20)


def seconds_of(*words: str) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "raykiln", *words], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(cli: Cli, count: int) -> bool:
    raykiln.up(cpus=2)
    idle, empty = head_mib(cli), seconds_of("ls")
    first = raykiln.submit(JOB, {"steps": 10**6, "pause": 0.5, "priority": 9})
    eventually(lambda: first.refresh().step)
    with_one, began = head_mib(cli), time.perf_counter()
    priorities = random.Random(0).choices(range(5), k=count)
    runs = [raykiln.submit(JOB, {"priority": priority}) for priority in priorities]
    print(f"{count} submissions took {(time.perf_counter() - began) / count:.2f} s each")
    each = (head_mib(cli) - with_one) / count
    print(f"a waiting job takes {each:.2f} MiB on the head, and the running one {with_one - idle:.0f} MiB")
    for words in (["ls"], ["ls", "--limit", "0"], ["ls", "--json"]):
        print(f"{' '.join(words)}: {seconds_of(*words):.2f} s, and ls with no runs {empty:.2f} s", flush=True)

    kill_all(service(cli, "ray"))
    began = time.perf_counter()
    raykiln.up(cpus=2)
    eventually(lambda: first.refresh().progress.attempt == 2)
    waiting = sum("waiting for room" in run.refresh().reason for run in runs)
    print(
        f"the head was killed: {time.perf_counter() - began:.0f} s later its job runs, and {waiting} wait", flush=True
    )
    first.stop()

    began = time.perf_counter()
    in_order = [run for _, run in sorted(zip(priorities, runs, strict=True), key=lambda pair: -pair[0])]
    starts = []
    for run in in_order:
        starts.append(run.wait().record.attempts[-1].started_at or 0)
        if len(starts) % 50 == 0:
            print(f"{len(starts)} have run, in order: {starts == sorted(starts)}", flush=True)
    succeeded, passed = (
        sum(run.status == "succeeded" for run in runs),
        sum(a > b for a, b in itertools.pairwise(starts)),
    )
    print(f"{succeeded} succeeded, one every {(time.perf_counter() - began) / count:.1f} s, and {passed} out of order")
    return waiting == succeeded == count and not passed


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYKILN_HOME"] = folder
        try:
            passed = measure(Cli(Path(folder), folder), int(sys.argv[1]) if sys.argv[1:] else 500)
        finally:
            raykiln.down()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
