"""The plan's memory estimate beside what runs measure, and the memory that tokenising takes at two sizes.

python benchmarks/llm_memory.py training [PART OF A NAME]... | tokenising 'TEXT/*.txt'
"""

import contextlib
import glob
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

import raykiln

WIDE = {"model.width": 512, "model.heads": 8, "model.layers": 8, "train.batch": 2}
LARGE = {"model.width": 1024, "model.heads": 8, "model.layers": 8, "model.context": 32, "train.batch": 4}
CASES = {
    "default shape": {},
    "long batches, GPT-2, fp32": {
        "model.family": "gpt2",
        "model.width": 256,
        "model.context": 256,
        "train.precision": "fp32",
    },
    "long batches, bf16": {"model.width": 256, "model.context": 256},
    "wide, AdamW": WIDE,
    "wide, Adam-mini": WIDE | {"optimizer.name": "adam-mini"},
    "wide, Muon, 2 workers, ZeRO-3": WIDE | {"optimizer.name": "muon", "resources.workers": 2, "train.zero": 3},
    "wide, 2 workers, ZeRO-3, offload": WIDE | {"resources.workers": 2, "train.zero": 3, "train.offload": True},
    "large vocabulary, ZeRO-0, recomputed": {
        "model.pad_vocab": 50_000,
        "model.width": 256,
        "train.zero": 0,
        "train.batch": 8,
        "train.activation_checkpointing": True,
    },
    **{f"large, 2 workers, ZeRO-{stage}": LARGE | {"resources.workers": 2, "train.zero": stage} for stage in range(4)},
    "large, 1 worker, ZeRO-3": LARGE | {"train.zero": 3},
    "large, 4 workers, ZeRO-3": LARGE | {"resources.workers": 4, "train.zero": 3},
    "large, 4 workers, ZeRO-2": LARGE | {"resources.workers": 4, "train.zero": 2},
    "large, 2 workers, ZeRO-2, offload": LARGE | {"resources.workers": 2, "train.zero": 2, "train.offload": True},
    "large, sharpness": LARGE | {"train.sharpness_every": 3, "model.layers": 2},
}


def training(*only: str) -> None:
    job = {"kind": "llm.pretrain", "train": {"steps": 3}, "checkpoint": {"every": 1, "keep": 1}}
    job["data"] = {"files": "stdlib:a*.py", "tokenizer": "bytes", "eval_tokens": 256}
    for name, changes in (case for case in CASES.items() if not only or any(part in case[0] for part in only)):
        plan, run = raykiln.check(job, changes).plan, raykiln.run(job, changes)
        planned, measured = plan["memory_per_worker_mib"], run.result["peak_memory_mib"]
        saved = sum(next(run.folder.checkpoints.committed()).store.files().values()) / plan["parameters"]
        print(f"{name}: {plan['parameters']:,} parameters, planned {planned} MiB, measured {measured:.0f}, ", end="")
        print(f"ratio {planned / measured:.2f}; optimiser state {saved - 4:.2f} bytes a parameter", flush=True)


def write_documents(path: Path, pattern: str, megabytes: int) -> None:
    """Documents of 1,000 characters, each unlike all others."""
    text = "".join(Path(name).read_text() for name in sorted(glob.glob(pattern)))
    with path.open("w") as file:
        for number in range(1000 * megabytes):
            start = number * 1000 % (len(text) - 1000)
            print(json.dumps({"text": f"{number} {text[start : start + 1000]}"}, ensure_ascii=False), file=file)


def tokenising(pattern: str) -> None:
    for megabytes in (20, 200):
        with tempfile.TemporaryDirectory() as scratch:
            write_documents(path := Path(scratch, "text.jsonl"), pattern, megabytes)
            job = {"kind": "llm.pretrain", "data": {"files": str(path), "tokenizer": "openai-community/gpt2"}}
            run, peaks, shown = raykiln.submit(job, storage=scratch), {"driver": 0, "task": 0}, {}
            while run.refresh().status == "queued":
                shown.setdefault(run.reason, time.monotonic())
                with contextlib.suppress(psutil.Error, StopIteration):
                    driver = psutil.Process(run.folder.leases.newest().pid or 1)
                    raylet = next(each for each in driver.parents() if each.name() == "raylet")
                    tasks = [each for each in raylet.children() if "_encode_in_a_task" in each.cmdline()[0]]
                    for name, process in (("driver", driver), *(("task", each) for each in tasks)):
                        peaks[name] = max(peaks[name], process.memory_info().rss >> 20)
                time.sleep(0.1)
            seconds = time.monotonic() - shown["reading the text"]
            run.stop(now=True)
            print(f"{megabytes} MB: {seconds:.0f} s, peak MiB {peaks}, {run.record.plan['train_tokens']:,} tokens")
            print("  shown:", " | ".join(list(shown)[:7]), flush=True)


if __name__ == "__main__":
    raykiln.up(cpus=4 if sys.argv[1] == "training" else 2)
    try:
        {"training": training, "tokenising": tokenising}[sys.argv[1]](*sys.argv[2:])
    finally:
        raykiln.down()
