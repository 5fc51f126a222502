"""How long a tiny LLM job takes to its first step with `--local`, over importing torch and DeepSpeed.

python benchmarks/local_start.py, on an idle machine. Each round has a new home, so its data is not cached.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from raykiln.offline import SWITCHES
from raykiln.runs.journal import JournalReader
from raykiln.storage.store import Store

ROUNDS = 5
JOB = {
    "kind": "llm.pretrain",
    "data": {"files": "stdlib:os.py", "tokenizer": "bytes"},
    "model": {"layers": 1, "heads": 2, "width": 32, "context": 32},
    "train": {"steps": 1, "batch": 4},
}
# DeepSpeed imports MLflow if it can. Raykiln spares itself that, and so does the peer.
IMPORTS = "import sys, time; sys.modules['mlflow'] = None; import torch, deepspeed; print(time.time())"


def to_import() -> float:
    started = time.time()
    printed = subprocess.check_output([sys.executable, "-c", IMPORTS], env=os.environ | SWITCHES, text=True)
    return float(printed.split()[-1]) - started


def to_first_step() -> float:
    with tempfile.TemporaryDirectory() as folder:
        (job := Path(folder, "job.yaml")).write_text(json.dumps(JOB))
        command, started = [sys.executable, "-m", "raykiln", "run", job, "--local", "--json"], time.time()
        ended = subprocess.run(command, env=os.environ | {"RAYKILN_HOME": folder}, capture_output=True, check=True)
        entries = JournalReader(Store(Path(json.loads(ended.stdout)["dir"], "metrics"))).new_entries()
        return next(entry.time for entry in entries if "train/loss" in entry.metrics) - started


if __name__ == "__main__":
    rounds = [(to_import(), to_first_step()) for _ in range(ROUNDS)]
    imports, steps = (statistics.median(each) for each in zip(*rounds, strict=True))
    ratio = statistics.median(step / imported for imported, step in rounds)
    print(f"importing torch and DeepSpeed: {imports:.1f} s; to step 1: {steps:.1f} s; ratio: {ratio:.2f}")
