"""Training speed and peak memory on one GPU, each beside its peer in the same run.

python benchmarks/gpu_speed.py [--only llm|mesh] [--small] [key=value…]. The overrides go to our LLM job. `--small` has
sizes that a CPU finishes. Ours are whole local runs, timed by their journals. It goes on after a failure.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import raykiln
from raykiln.checks.job import load_job
from raykiln.kinds.mesh.data.synth import ellipsoid_flow, sphere
from raykiln.kinds.mesh.model.shape import Shape
from raykiln.kinds.mesh.model.transolver import Transolver
from raykiln.runs.journal import JournalReader
from support.direct_transolver import direct_forward

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_STEPS, TIMED_STEPS, VOCAB = 3, 5, 32_000


def llm_job(folder: Path, small: bool) -> dict:
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(VOCAB, size=5_000_000, dtype=np.uint16))
    model = {"layers": 1, "width": 32, "context": 32} if small else {"preset": "llama-1.1b", "context": 2048}
    data = {"files": str(folder / "tokens.npy"), "vocab_size": VOCAB}
    return {"kind": "llm.pretrain", "data": data, "model": model, "train": {"steps": 10_000, "batch": 32}}


def mesh_job(folder: Path, small: bool, width: int, points: int) -> dict:
    for name, axes in (("train", [1.2, 0.6, 0.8]), ("val", [1.0, 0.7, 0.5])):
        positions, normals, cp = ellipsoid_flow(sphere(2000 if small else points)[0], np.array(axes))
        np.savez(folder / f"{name}.npz", points=positions, normals=normals, cp=cp)
    data = {name: str(folder / f"{name}.npz") for name in ("train", "val")} | {"inputs": ["normals"], "targets": ["cp"]}
    model = {"width": width, "layers": 4, "heads": 8 if width > 64 else 4, "slices": 32}
    return {"kind": "mesh.transolver", "data": data, "model": model, "train": {"steps": 1_000_000, "batch": 1}}


def finish(step_seconds: float) -> None:
    """At once: a run's last checkpoint is not what is timed."""
    peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else None
    print("\nresult", json.dumps({"step_seconds": step_seconds, "peak_gib": peak}), flush=True)
    os._exit(0)


def ours(job: dict, overrides: list[str], steps: int) -> None:
    def look(run: raykiln.Run) -> None:
        # Losses are read in bursts, so only a burst's last entry says when the device had done its step.
        entries = [each for each in JournalReader(run.folder.metrics).new_entries() if "train/loss" in each.metrics]
        ends = [one for one, then in itertools.pairwise(entries) if then.time - one.time > 0.05]
        ends = [each for each in ends if each.step >= WARM_STEPS]
        if ends and ends[-1].step - ends[0].step >= steps:
            finish((ends[-1].time - ends[0].time) / (ends[-1].step - ends[0].step))

    raykiln.run(job, overrides, local=True, watch=look)


def plain_loop(model: torch.nn.Module, losses, steps: int) -> None:
    """`losses()` yields the parts of a step's loss."""
    optimizer, ends = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for _ in range(WARM_STEPS + steps):
        for loss in losses():
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    finish(statistics.median(np.diff(ends[WARM_STEPS - 1 :])))


def transformers_llama(job: dict, compiled: bool) -> None:
    import transformers

    shape, batch, rows = load_job(job).job.model.shape(VOCAB), job["train"]["batch"], 4
    sizes = {"hidden_size": shape.width, "intermediate_size": shape.ffn, "num_hidden_layers": shape.layers}
    heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    with torch.device(DEVICE):
        config = transformers.LlamaConfig(vocab_size=VOCAB, **sizes, **heads, use_cache=False)
        model = transformers.LlamaForCausalLM(config)
    call = torch.compile(model) if compiled else model

    def losses():
        for tokens in torch.randint(VOCAB, (batch, shape.context), device=DEVICE).split(rows):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = call(tokens, labels=tokens).loss
            yield loss * rows / batch

    plain_loop(model, losses, TIMED_STEPS)


def direct_mesh(job: dict) -> None:
    model, arrays = Transolver(Shape(6, 1, **job["model"])).to(DEVICE), np.load(job["data"]["train"])
    features = torch.tensor(np.hstack([arrays["points"], arrays["normals"]]), dtype=torch.float32, device=DEVICE)[None]
    targets = torch.tensor(arrays["cp"], dtype=torch.float32, device=DEVICE)[None, :, None]

    def losses():
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = direct_forward(model, features)
        yield (outputs - targets).norm() / targets.norm()

    plain_loop(model, losses, 4 * TIMED_STEPS)


def arms(folder: Path, small: bool, overrides: list[str]) -> dict:
    found = {
        "llm, ours": lambda: ours(llm_job(folder, small), overrides, TIMED_STEPS),
        "llm, transformers": lambda: transformers_llama(llm_job(folder, small), False),
        "llm, transformers compiled": lambda: transformers_llama(llm_job(folder, small), True),
    }
    for size in ((64, 1_000_000), (256, 300_000)):
        name = "mesh of width {} and {:,} points".format(*size)
        found[f"{name}, ours"] = lambda size=size: ours(mesh_job(folder, small, *size), [], 4 * TIMED_STEPS)
        found[f"{name}, direct"] = lambda size=size: direct_mesh(mesh_job(folder, small, *size))
    return found


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", default="", help="Run the arms whose name has this text.")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    options = parser.parse_args()
    named = arms(Path(os.environ.get("RAYKILN_HOME", folder)), options.small, options.overrides)
    if options.arm:
        named[options.arm]()
    job = load_job(llm_job(folder, options.small), options.overrides).job
    tokens, flops = job.train.batch * job.model.context, job.model.shape(VOCAB).flops_per_token(job.model.context)
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "with torch", torch.__version__)
    for name in (each for each in named if options.only in each):
        command, env = [sys.executable, *sys.argv, "--arm", name], os.environ | {"RAYKILN_HOME": str(folder)}
        ended = subprocess.run(command, env=env, capture_output=True, text=True)
        if ended.returncode:
            print(f"{name} failed:\n{ended.stderr[-3000:]}", flush=True)
            continue
        found = json.loads(ended.stdout.rpartition("\nresult")[2])
        if name.startswith("llm"):
            found["tokens_per_second"] = tokens / found["step_seconds"]
            found["tflops"] = found["tokens_per_second"] * flops / 1e12
        print(f"{name}:", json.dumps({key: each and round(each, 4) for key, each in found.items()}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
