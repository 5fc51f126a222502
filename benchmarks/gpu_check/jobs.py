"""The jobs that are checked and timed, with their data. Nothing is downloaded."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import raykiln
from raykiln.checks.job import load_job

STEPS, SAVED_STEP = 12, 4


def tiny(kind: str, device: str) -> dict[str, Any]:
    """Its losses fall fast, so that a wrong update shows within its few steps."""
    if kind == "llm":
        model = {"layers": 2, "heads": 4, "kv_heads": 2, "width": 64, "context": 64}
        job = {"kind": "llm.pretrain", "data": _tokens(256, 20_000) | {"eval_tokens": 512}, "model": model}
    else:
        model = {"width": 32, "layers": 2, "slices": 8}
        job = {"kind": "mesh.transolver", "data": _meshes(4, 300), "model": model}
    train = {"steps": STEPS, "batch": 2, "eval_every": STEPS, "precision": "fp32", "compile": False}
    resources = _resources(device) | {"cpus_per_worker": 1}
    return job | {"train": train, "resources": resources, "checkpoint": {"every": SAVED_STEP, "keep": STEPS}}


def llama(device: str) -> dict[str, Any]:
    """It says what to train and leaves the rest to the defaults. It is long, as `auto` compiles only long runs."""
    model, vocab = {"preset": "llama-1.1b", "context": 2048}, 32_000
    if device == "cpu":
        model, vocab = {"layers": 1, "heads": 4, "kv_heads": 2, "width": 32, "context": 32}, 256
    job = {"kind": "llm.pretrain", "data": _tokens(vocab, 2500 * model["context"]), "model": model}
    return job | {"train": {"steps": 10_000, "batch": 32}, "resources": _resources(device)}


def work_of_a_step(job: dict[str, Any]) -> dict[str, float]:
    """Of a language model, counted as the PaLM paper does: attention in full, and nothing that is recomputed."""
    settings = load_job(job).job
    shape, tokens = settings.model.shape(settings.data.vocab_size), settings.train.batch * settings.model.context
    return {"tokens": tokens, "flops": float(tokens * shape.flops_per_token(shape.context))}


def mesh(device: str, width: int, points: int) -> dict[str, Any]:
    model = {"width": width, "layers": 4, "heads": 8 if width > 64 else 4, "slices": 32}
    job = {"kind": "mesh.transolver", "data": _meshes(1, points // 1000 if device == "cpu" else points), "model": model}
    return job | {"train": {"steps": 100_000, "batch": 1}, "resources": _resources(device)}


def how_it_trained(run: raykiln.Run, device: str) -> str:
    """In the run's own words. A local run takes the CPU if it finds no GPU, and would then pass every check."""
    how = re.findall(r"Training on (.*)\.$", run.logs(), re.MULTILINE)
    if not how or not all(each.startswith(device) for each in how):
        raise AssertionError(f"The run did not train on {device}. Its log has {how}.")
    return str(how[-1])


def _resources(device: str) -> dict[str, int]:
    return {"workers": 1, "gpus_per_worker": int(device != "cpu")}


def _written(name: str, write: Callable[[Path], None]) -> Path:
    """The folder of this name, which the first process to need it fills. A fork must name its source's files."""
    if not (folder := Path(os.environ["RAYKILN_HOME"], name)).exists():
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                write(draft := Path(tempfile.mkdtemp(dir=folder.parent)))
                draft.rename(folder)
    return folder


def _tokens(vocab: int, count: int) -> dict[str, Any]:
    """By Zipf's law, as in text."""

    def write(folder: Path) -> None:
        np.save(folder / "tokens", (np.random.default_rng(0).zipf(1.3, count) % vocab).astype(np.uint16))

    return {"files": str(_written(f"tokens-{vocab}-{count}", write) / "tokens.npy"), "vocab_size": vocab}


def _meshes(count: int, points: int) -> dict[str, Any]:
    """Ellipsoids, each with the pressure that a sphere in potential flow has at the same normal.

    Their sizes differ, as real ones' do, so that compiled code has to take any length.
    """

    def write(folder: Path) -> None:
        draws = np.random.default_rng(0)
        for name, size in {"val": points, **{f"train-{each}": points + 70 * each for each in range(count)}}.items():
            directions, axes = _unit(draws.normal(size=(size, 3))), draws.uniform(0.5, 1.5, 3)
            normals = _unit(directions / axes)
            np.savez(folder / name, points=directions * axes, normals=normals, cp=1 - 2.25 * (1 - normals[:, 0] ** 2))

    folder = _written(f"meshes-{count}-{points}", write)
    return {"train": f"{folder}/train-*.npz", "val": f"{folder}/val.npz", "inputs": ["normals"], "targets": ["cp"]}


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
