"""Tokens a second beside `transformers` and hand-written loops, on the same two cores of an idle machine.

python benchmarks/llm_speed.py avx2|bf16|peers [ROUNDS]. `avx2` forbids both sides every newer instruction.
Run `peers` as unshare --net --map-root-user sh -c 'ip link set lo up && COMMAND': the rendezvous of its Ray Train
script listens on every interface and asks the name server.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import llm_peers as peers
import numpy as np
from plain_job import run_plain_job

import raykiln
from raykiln.runs.journal import JournalReader

ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
"""What `keep_freed_memory` sets in our workers."""
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
TWO_CORES = {"resources.cpus_per_worker": 2}
COMPILED = {"train.compile": True}
BF16 = {"train.precision": "bf16"}


def ours(tokens: Path, changes: dict[str, object]) -> dict[str, float]:
    job = {
        "kind": "llm.pretrain",
        "data": {"files": str(tokens), "vocab_size": peers.VOCAB, "eval_tokens": peers.CONTEXT},
        "model": {
            "family": "gpt2",
            "layers": peers.LAYERS,
            "heads": peers.HEADS,
            "width": peers.WIDTH,
            "context": peers.CONTEXT,
        },
        "train": {"steps": peers.STEPS, "batch": peers.BATCH, "eval_every": peers.STEPS},
    }
    run = raykiln.run(job, changes)
    # By the clock, as for the peers.
    ends = [entry.time for entry in JournalReader(run.folder.metrics).new_entries() if "train/loss" in entry.metrics]
    speed = (peers.STEPS - 1) * peers.BATCH * peers.CONTEXT / (ends[-1] - ends[0])
    return {"tokens_per_second": speed, "last_loss": run.metrics()["train/loss"][-1][1]}


def peer(name: str, **env: str) -> dict[str, float]:
    output = subprocess.check_output(
        [sys.executable, peers.__file__, name, "2"], env=os.environ | env, text=True, stderr=subprocess.DEVNULL
    )
    return {"tokens_per_second": json.loads(output.rpartition("\nresult")[2])["tokens_per_second"]}


def by_hand() -> dict[str, float]:
    found = json.loads(run_plain_job(peers.__file__, "by_hand", 2).rpartition("\nresult")[2].splitlines()[0])
    return {"tokens_per_second": found["tokens_per_second"]}


def comparisons(tokens: Path) -> dict[str, list[tuple[tuple, tuple]]]:
    """By suite, pairs of arms. An arm is its name and the call that measures it."""

    def job(name: str, changes: dict[str, object]) -> tuple:
        return f"ours, {name}", lambda: ours(tokens, changes)

    transformers = "transformers, eager fp32", lambda: peer("eager_transformers")
    compiled, one_core = job("compiled bf16", BF16 | COMPILED), BF16 | COMPILED | {"resources.cpus_per_worker": 1}
    return {
        "avx2": [
            (job("2 CPUs given", TWO_CORES), transformers),
            (job("all by default", {}), transformers),
            (job("compiled", COMPILED), transformers),
        ],
        "bf16": [(job("all by default", {}), transformers), (compiled, transformers)],
        "peers": [
            (compiled, ("plain loop, compiled bf16", lambda: peer("compiled_loop"))),
            (compiled, ("the same with our allocator", lambda: peer("compiled_loop", **ALLOCATOR))),
            (job("2 workers of 1 core", one_core | {"resources.workers": 2}), job("1 worker of 1 core", one_core)),
            (job("eager bf16", BF16), ("Ray Train and DeepSpeed by hand, eager bf16", by_hand)),
        ],
    }


def main(tokens: Path, suite: str, rounds: int) -> None:
    np.save(tokens, np.random.default_rng(0).integers(peers.VOCAB, size=500_000, dtype=np.uint16))
    pairs, speeds = comparisons(tokens)[suite], defaultdict(list)
    for _ in range(rounds):
        for name, measure in dict(arm for pair in pairs for arm in pair).items():
            found = measure()
            speeds[name].append(found["tokens_per_second"])
            print(name, {key: round(value, 5) for key, value in found.items()}, flush=True)

    print("\nTokens a second, and the ratios within each round:")
    for (one, _), (other, _) in pairs:
        ratios = [top / bottom for top, bottom in zip(speeds[one], speeds[other], strict=True)]
        medians = " / ".join(f"{name} ({statistics.median(speeds[name]):,.0f})" for name in (one, other))
        print(f"{medians}: median {statistics.median(ratios):.2f} of", *(f"{each:.2f}" for each in ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("suite", choices=["avx2", "bf16", "peers"])
    parser.add_argument("rounds", type=int, nargs="?", default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # A cluster of its own, as one that is up has the variables that it was started with.
        os.environ.update(AVX2 if options.suite == "avx2" else {}, RAYKILN_HOME=scratch)
        raykiln.up(cpus=2)
        try:
            main(Path(scratch, "tokens.npy"), options.suite, options.rounds)
        finally:
            raykiln.down()
