"""Tokens a second and time to the first step, beside three peers on the same two cores.

unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/llm_speed.py [ROUNDS]', on an idle machine.
The namespace is for the hand-written peer, whose rendezvous listens on every interface and asks the name server.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import llm_peers as peers
import numpy as np

import raykiln
from raykiln.offline import SWITCHES
from raykiln.runs.journal import JournalReader
from raykiln.services.embedded import Embedded

ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
"""What `keep_freed_memory` sets in our workers."""


def ours(tokens: Path, workers: int, cpus: int, compiled: bool) -> dict[str, float]:
    job = {
        "kind": "llm.pretrain",
        "resources": {"workers": workers, "cpus_per_worker": cpus},
        "data": {"files": str(tokens), "vocab_size": peers.VOCAB, "eval_tokens": peers.CONTEXT},
        "model": {
            "family": "gpt2",
            "layers": peers.LAYERS,
            "heads": peers.HEADS,
            "width": peers.WIDTH,
            "context": peers.CONTEXT,
        },
        "train": {
            "steps": peers.STEPS,
            "batch": peers.BATCH,
            "precision": "bf16",
            "compile": compiled,
            "eval_every": peers.STEPS,
        },
    }
    submitted = time.time()
    run = raykiln.run(job)
    # By the clock, as for the peers.
    ends = [entry.time for entry in JournalReader(run.folder.metrics).new_entries() if "train/loss" in entry.metrics]
    speed = (peers.STEPS - 1) * peers.BATCH * peers.CONTEXT / (ends[-1] - ends[0])
    return {
        "tokens_per_second": speed,
        "mfu": run.metrics()["perf/mfu"][-1][1],
        "seconds_to_step_1": ends[0] - submitted,
    }


def peer(name: str, **env: str) -> dict[str, float]:
    output = subprocess.check_output(
        [sys.executable, peers.__file__, name, "2"], env=os.environ | env, text=True, stderr=subprocess.DEVNULL
    )
    return {"tokens_per_second": json.loads(output.rpartition("\nresult")[2])["tokens_per_second"]}


def by_hand() -> dict[str, float]:
    jobs, name, submitted = Embedded().jobs(), f"by-hand-{time.time_ns()}", time.time()
    jobs.submit(name, shlex.join([sys.executable, peers.__file__, "by_hand", "2"]), {"env_vars": SWITCHES}, {})
    while jobs.job(name).active:
        time.sleep(0.25)
    found = json.loads(jobs.log(name).rpartition("\nresult")[2].splitlines()[0])
    return {"tokens_per_second": found["tokens_per_second"], "seconds_to_step_1": found["first_step_at"] - submitted}


def main(tokens: Path) -> None:
    np.save(tokens, np.random.default_rng(0).integers(peers.VOCAB, size=500_000, dtype=np.uint16))
    arms = {
        "transformers, eager fp32": lambda: peer("eager_transformers"),
        "plain loop, compiled bf16": lambda: peer("compiled_loop"),
        "the same with our allocator": lambda: peer("compiled_loop", **ALLOCATOR),
        "ours, 1 worker of 2 cores": lambda: ours(tokens, 1, 2, True),
        "ours, 1 worker of 1 core": lambda: ours(tokens, 1, 1, True),
        "ours, 2 workers of 1 core": lambda: ours(tokens, 2, 1, True),
        "by hand, eager bf16": by_hand,
        "ours, eager bf16": lambda: ours(tokens, 1, 2, False),
    }
    found = defaultdict(list)
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        for name, arm in arms.items():
            found[name].append(arm())
            print(name, {key: round(value, 2) for key, value in found[name][-1].items()}, flush=True)

    print("\nRatios within each round:")
    for one, other, key in (
        ("ours, 1 worker of 2 cores", "transformers, eager fp32", "tokens_per_second"),
        ("ours, 1 worker of 2 cores", "plain loop, compiled bf16", "tokens_per_second"),
        ("ours, 1 worker of 2 cores", "the same with our allocator", "tokens_per_second"),
        ("ours, 2 workers of 1 core", "ours, 1 worker of 1 core", "tokens_per_second"),
        ("ours, eager bf16", "by hand, eager bf16", "tokens_per_second"),
        ("ours, eager bf16", "by hand, eager bf16", "seconds_to_step_1"),
    ):
        ratios = [top[key] / bottom[key] for top, bottom in zip(found[one], found[other], strict=True)]
        print(f"{key}, {one} / {other}: median {statistics.median(ratios):.2f} of", *(f"{each:.2f}" for each in ratios))


if __name__ == "__main__":
    raykiln.up(cpus=2)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch, "tokens.npy"))
    finally:
        raykiln.down()
