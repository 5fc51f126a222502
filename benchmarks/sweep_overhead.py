"""What a two-worker DeepSpeed trial of one step costs in our sweep, and in a hand-written one on the same cluster.

unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/sweep_overhead.py', on an idle machine.
The namespace is for the peer, whose rendezvous listens on every interface and asks the name server.
"""

import time
from pathlib import Path

from plain_job import run_plain_job
from start_up import JOB

import raykiln

TRIALS = 4
SWEEP = JOB | {"tune": {"space": {"optimizer.lr": "loguniform(1e-4, 1e-2)"}, "trials": TRIALS}}


def ours(tracking_uri: str) -> None:
    assert all(trial["status"] == "succeeded" for trial in raykiln.tune(SWEEP).result["trials"])


def by_hand(tracking_uri: str) -> None:
    run_plain_job(Path(__file__).with_name("sweep_by_hand.py").absolute(), TRIALS, tracking_uri)


def main() -> None:
    tracking_uri, seconds = raykiln.up(cpus=2)["tracking_uri"], {}
    try:
        for sweep in (ours, by_hand):
            started = time.perf_counter()
            sweep(tracking_uri)
            seconds[sweep] = (time.perf_counter() - started) / TRIALS
            print(f"{sweep.__name__}: {seconds[sweep]:.1f} s a trial, over {TRIALS} trials", flush=True)
    finally:
        raykiln.down()
    print(f"ours / by hand: {seconds[ours] / seconds[by_hand]:.2f}")


if __name__ == "__main__":
    main()
