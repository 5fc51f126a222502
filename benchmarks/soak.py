"""Kill one LLM run 20 times at seeded random moments, and compare its weights with an unbroken run's.

python benchmarks/soak.py [SEED]. It takes several minutes, and exits with 1 if anything differs.
"""

import contextlib
import random
import sys
import time

import psutil

import raykiln
from raykiln.api.verification import differences_between

KILLS, STEPS = 20, 3000
JOB = {
    "kind": "llm.pretrain",
    "resources": {"workers": 2},
    "data": {"files": "stdlib:a*.py", "tokenizer": "bytes", "eval_tokens": 2048},
    "model": {"layers": 2, "heads": 2, "width": 48, "context": 32},
    "train": {"steps": STEPS, "batch": 8, "precision": "fp32", "eval_every": 100},
    "checkpoint": {"every": 7},
    "retries": KILLS,
}


def workers_of(run: raykiln.Run) -> list[psutil.Process]:
    """The driver and the workers are children of one raylet, on the embedded cluster that this script started."""
    raylet = next(each for each in psutil.Process(run.folder.leases.newest().pid).parents() if each.name() == "raylet")
    found = []
    for process in raylet.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if "".join(process.cmdline()[:1]).startswith("ray::RayTrainWorker") else []
    return found


def wait_until(run: raykiln.Run, condition) -> None:
    while not condition(run.refresh()):
        assert run.record.active, f"the run is {run.status} too early: {run.reason}"
        time.sleep(0.02)


def kill_once(run: raykiln.Run, number: int, step: int, chance: random.Random) -> None:
    """Mostly a worker that trains or saves; at times one that is still starting, or the driver."""
    victim = chance.choices(["worker", "starting worker", "driver"], [14, 3, 3])[0]
    wait_until(run, lambda run: run.status == "running" and len(run.record.attempts) == number)
    if victim == "starting worker":
        wait_until(run, lambda run: len(workers_of(run)) == 2)
        moment = time.monotonic() + chance.uniform(0, 4)  # On a quick machine it trains before then.
        wait_until(run, lambda run: time.monotonic() > moment or (run.progress and run.progress.attempt == number))
    else:
        wait_until(run, lambda run: run.progress and run.progress.attempt == number and run.step >= step)
        time.sleep(chance.uniform(0, 0.2))
    if victim == "driver":
        psutil.Process(run.folder.leases.newest().pid).kill()
    else:
        workers_of(run)[chance.randrange(2)].kill()
    print(f"kill {number}: a {victim}, near step {run.step}", flush=True)


def main() -> None:
    chance = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0)
    raykiln.up(cpus=2)
    try:
        unbroken, broken = raykiln.run(JOB, {"name": "unbroken"}), raykiln.submit(JOB, {"name": "soak"})
        # The last fifth is spared, so that the run cannot end before a signal lands.
        for number, step in enumerate(sorted(chance.sample(range(STEPS * 4 // 5), KILLS)), start=1):
            kill_once(broken, number, step, chance)
        broken.wait().raise_if_failed()
    finally:
        raykiln.down()
    differences = differences_between(unbroken, broken)
    print(f"{len(broken.record.attempts)} attempts; seconds: {broken.seconds()}")
    print(f"largest difference in the weights: {differences['weights']}, in anything: {max(differences.values())}")
    sys.exit(len(broken.record.attempts) != KILLS + 1 or max(differences.values()) > 0)


if __name__ == "__main__":
    main()
