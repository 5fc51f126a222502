"""How long a checkpoint of 100M parameters holds up training, beside DeepSpeed's own `save_checkpoint`.

python benchmarks/checkpoint_pause.py, on an idle machine. Two workers, ZeRO-2, AdamW, the temporary folder's disk.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from raykiln.checks.job import load_job
from raykiln.engines.gradient.layout import Layout
from raykiln.engines.gradient.state import Snapshots
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.engines.saver import Saver
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.llm.optim.blockwise import blockwise_adamw
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder
from raykiln.spec.placement import Placement
from raykiln.storage.store import Store

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.distributed import on_processes

ROUNDS = 4
JOB = {"kind": "llm.pretrain", "data": {"files": "none"}, "model": {"layers": 12, "heads": 12, "width": 768}}


def timed(action) -> float:
    dist.barrier()
    started = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - started


def measure(world, scratch: str) -> dict[str, list[float]]:
    job = load_job(JOB).job
    model = Transformer(job.model.shape(10_000))
    layout, optimizer = Layout(model.shape.parameters(), world.size, stage=2), blockwise_adamw(model, job.optimizer)
    engine = ZeroEngine(model, optimizer, layout, world, accumulation=1, clip=job.train.clip, bf16=False)
    attempt = Attempt(job, RunFolder(Store(Path(scratch))), 1, Placement(world.size))
    saver = Saver(attempt, attempt.journal() if world.leads else None, world.gather_objects)
    snapshots = Snapshots(engine, attempt, world)
    tokens = torch.zeros(1, 32, dtype=torch.long)

    def step() -> None:
        engine.accumulate(engine(tokens, tokens))

    step()
    seconds: dict[str, list[float]] = {
        "step": [],
        "ours": [],
        "next step": [],
        "rest of the write": [],
        "DeepSpeed": [],
    }
    for number in range(1, ROUNDS + 1):
        seconds["step"].append(timed(step))
        seconds["ours"].append(timed(lambda number=number: saver.start(number, lambda: snapshots.take(number, {}))))
        seconds["next step"].append(timed(step))
        seconds["rest of the write"].append(timed(saver.finish))
        seconds["DeepSpeed"].append(timed(lambda: engine._engine.save_checkpoint(scratch, "theirs")))
        os.sync()
    return seconds


if __name__ == "__main__":
    print(f"{load_job(JOB).job.model.shape(10_000).parameters():,} parameters")
    with tempfile.TemporaryDirectory() as folder:
        found = on_processes(2, measure, folder)[0]
    for name, values in found.items():
        print(f"{name}: median {statistics.median(values):.2f} s of", ", ".join(f"{each:.2f}" for each in values))
    print(f"ours / DeepSpeed: {statistics.median(found['ours']) / statistics.median(found['DeepSpeed']):.2f}")
