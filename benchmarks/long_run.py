"""Each command's peak memory and time on a week's run, beside those on a short run.

python benchmarks/long_run.py [--steps 600000] [--log-mb 300] [--storage s3://BUCKET/PREFIX], on an idle Linux machine.
Both runs are a script that failed. Each then gets a log, and 10 metrics in three attempts with redone steps.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SHORT_STEPS = 100
NAMES = ["train/loss", *(f"train/figure_{number}" for number in range(9))]
COMMANDS = [
    "status {run}",
    "logs {run} --tail 100",
    "logs {run}",
    "logs {run} -f",
    "logs {run} --json",
    "metrics {run}",
    "metrics {run} train/loss",
    "metrics {run} --json",
    "compare {run} {other} --html page.html --overwrite",
    "sync {run}",
    "resume {run} --local",
]
QUICK_COMMANDS, QUICK_ROUNDS = 2, 5


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """A child's peak begins at its parent's, so this process imports nothing large."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fill(address: str, steps: int, log_bytes: int) -> None:
    import raykiln
    from raykiln.runs.journal import Entry
    from raykiln.runs.logs import LogWriter

    folder, rng = raykiln.open_run(address).folder, random.Random(0)
    record, third = folder.record(), steps // 3
    folder.write_record(record.but(attempts=[record.attempts[0].model_copy(update={"number": n}) for n in (1, 2, 3)]))
    for attempt, last in enumerate((third, 2 * third, steps), start=1):
        journal = folder.journal(attempt)
        for step in range(1 + (attempt - 1) * third * 99 // 100, last + 1):
            metrics = {name: rng.random() for name in NAMES} | ({"val/loss": 1 / step} if step % 100 == 0 else {})
            journal.add(Entry(step, record.created_at + step, metrics))
            if step % 1000 == 0 or step == last:
                journal.flush()
    log, part = LogWriter(folder.logs), (b"x" * 99 + b"\n") * min(2700, log_bytes // 100)
    for _ in range(log_bytes // len(part)):
        log.write(3, part)
        log.flush()
    log.close()


def measure(words: list[str]) -> tuple[float, float]:
    """MiB and seconds."""
    with tempfile.TemporaryFile() as errors:
        started = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", "raykiln", *words], stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"raykiln {' '.join(words)} failed:\n{errors.read().decode()}")
    return usage.ru_maxrss / 1024, time.monotonic() - started


def in_mlflow(address: str) -> dict[str, float]:
    """The time to fetch its histories, and that of one turn of a live mirror that has caught up."""
    import raykiln
    from raykiln.tracking.mirror import Mirror

    run = raykiln.open_run(address)
    mirror = Mirror(run.folder, run.record.submission.tracking_uri)
    with mirror.server.client() as client:
        started, names = time.monotonic(), client.get_run(run.mirror.run_id).data.metrics
        points = sum(len(client.get_metric_history(run.mirror.run_id, name)) for name in names)
        fetching = time.monotonic() - started
    journal, going, turns = run.folder.journal(run.record.attempts[-1].number), run.record.but(status="running"), []
    for step in range(10**9, 10**9 + 20):
        journal.log(step, dict.fromkeys(NAMES, 1.0))
        journal.flush()
        started = time.monotonic()
        mirror.send(going)
        turns.append(time.monotonic() - started)
    return {"points in MLflow": points, "s to fetch them": fetching, "s for a live mirror's turn": max(turns[1:])}


def raykiln_json(*words: str) -> Any:
    return json.loads(subprocess.run([sys.executable, "-m", "raykiln", *words, "--json"], capture_output=True).stdout)


def compare(steps: int, log_bytes: int) -> None:
    mended = Path("mended").absolute()
    Path("train.py").write_text(f"import os, sys\nsys.exit(not os.path.exists({str(mended)!r}))\n")
    Path("job.yaml").write_text(json.dumps({"kind": "script", "command": "python train.py", "retries": 0}))
    short, long, other = (raykiln_json("run", "job.yaml", "--local")["dir"] for _ in range(3))
    mended.touch()
    for run, size in {short: (SHORT_STEPS, 20_000), long: (steps, log_bytes), other: (SHORT_STEPS, 20_000)}.items():
        apart(fill, run, *size)
    raykiln_json("ui")
    print(f"{'':52}{'short MiB':>10}{'long MiB':>10}{'more':>6}{'short s':>9}{'long s':>8}{'ratio':>7}")
    for number, command in enumerate(COMMANDS):
        both = [[word.format(run=run, other=other) for word in command.split()] for run in (short, long)]
        rounds = [[*measure(both[0]), *measure(both[1])] for _ in range(QUICK_ROUNDS if number < QUICK_COMMANDS else 1)]
        small, quick, large, slow = map(statistics.median, zip(*rounds, strict=True))
        print(f"{command:52}{small:10.0f}{large:10.0f}{large - small:6.0f}{quick:9.2f}{slow:8.2f}{slow / quick:7.2f}")
    of_short, of_long = apart(in_mlflow, short), apart(in_mlflow, long)
    for label in of_short:
        print(f"{label}: {of_short[label]:.6g} short, {of_long[label]:.6g} long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600_000)
    parser.add_argument("--log-mb", type=int, default=300)
    parser.add_argument("--storage", help="Default: a scratch folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raykiln-benchmark-") as scratch:
        os.chdir(scratch)
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ.update(RAYKILN_HOME=f"{scratch}/home", RAYKILN_STORAGE=options.storage or f"{scratch}/runs")
        try:
            compare(options.steps, options.log_mb * 10**6)
        finally:
            raykiln_json("down")
