"""The default `resources.cpus_per_worker` beside the best fixed one, for one job and for two at once, on two cores.

python benchmarks/shared_cores.py [ROUNDS], on an idle machine. The job is the GPT-2 of llm_speed.py, uncompiled.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import llm_peers as peers
import numpy as np

import raykiln
from raykiln.runs.journal import JournalReader

WARM_STEPS, SECONDS = 2, 12


def step_ends(run: raykiln.Run) -> list[float]:
    return [entry.time for entry in JournalReader(run.folder.metrics).new_entries() if "train/loss" in entry.metrics]


def tokens_per_second(tokens: Path, jobs: int, cpus: int | str) -> float:
    """Of all the jobs together, while all of them train."""
    shape = {"layers": peers.LAYERS, "heads": peers.HEADS, "width": peers.WIDTH, "context": peers.CONTEXT}
    job = {
        "kind": "llm.pretrain",
        "resources": {"cpus_per_worker": cpus},
        "data": {"files": str(tokens), "vocab_size": peers.VOCAB},
        "model": {"family": "gpt2", **shape},
        "train": {"steps": 10_000, "batch": peers.BATCH, "compile": False},
    }
    runs = [raykiln.submit(job) for _ in range(jobs)]
    while min(len(step_ends(run.refresh().raise_if_failed())) for run in runs) < WARM_STEPS:
        time.sleep(0.5)
    start = time.time()
    time.sleep(SECONDS)
    timed = [[end for end in step_ends(run) if end > start] for run in runs]
    for run in runs:
        run.stop(now=True)
    return sum((len(ends) - 1) / (ends[-1] - ends[0]) for ends in timed) * peers.BATCH * peers.CONTEXT


def main(tokens: Path, rounds: int) -> None:
    np.save(tokens, np.random.default_rng(0).integers(peers.VOCAB, size=500_000, dtype=np.uint16))
    for jobs, fixed in ((1, 2), (2, 1)):
        ratios = []
        for _ in range(rounds):
            default, peer = (tokens_per_second(tokens, jobs, cpus) for cpus in ("auto", fixed))
            print(f"{jobs} at once: {default:,.0f} tokens/s by default, {peer:,.0f} with {fixed}", flush=True)
            ratios.append(default / peer)
        print(f"{jobs} at once, default / cpus_per_worker {fixed}: median {statistics.median(ratios):.2f}", flush=True)


if __name__ == "__main__":
    raykiln.up(cpus=2)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch, "tokens.npy"), int(sys.argv[1]) if sys.argv[1:] else 3)
    finally:
        raykiln.down()
