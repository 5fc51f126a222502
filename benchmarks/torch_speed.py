"""A small ResNet's samples a second with `kind: torch`, over those of a plain PyTorch loop on as many threads.

python benchmarks/torch_speed.py DIGITS.npz, on an idle machine. The file has `images` of 28 by 28, and `labels`.
Both sides are timed by the clock over whole epochs after the first, with their validations. Raykiln's time also has its
journal and its checkpoints. Each side runs in a process of its own, and they take turns.
"""

import argparse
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
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import raykiln
from raykiln.runs.journal import JournalReader

BATCH, RATE, VAL_SAMPLES = 64, 1e-3, 416
"""4,000 images leave 56 whole batches for training."""


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
        self.body = nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs))
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        self.skip = nn.Identity() if stride == 1 else projection

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.relu(self.body(hidden) + self.skip(hidden))


class Shifted(Dataset[tuple[Tensor, Tensor]]):
    """Each image is moved by up to two pixels."""

    def __init__(self, data: TensorDataset) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self.data[index]
        return image.roll(torch.randint(-2, 3, (2,)).tolist(), (1, 2)), label


def build(file: str, augmented: bool) -> raykiln.TorchTask:
    """ResNet-8, as for CIFAR."""
    arrays = np.load(file)
    data = TensorDataset(torch.tensor(arrays["images"]).view(-1, 1, 28, 28) / 255, torch.tensor(arrays["labels"]))
    train = Subset(Shifted(data) if augmented else data, range(VAL_SAMPLES, len(data)))
    stem = nn.Conv2d(1, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return raykiln.TorchTask(model=model, train=train, val=Subset(data, range(VAL_SAMPLES)), loss=nn.CrossEntropyLoss())


def plain(given: argparse.Namespace) -> float:
    torch.set_num_threads(given.threads)
    task, ends = build(given.file, given.augmented), []
    optimizer = torch.optim.AdamW(task.model.parameters(), RATE, fused=True)
    for _ in range(given.epochs):
        task.model.train()
        for images, labels in DataLoader(task.train, BATCH, shuffle=True):
            optimizer.zero_grad()
            task.loss(task.model(images), labels).backward()
            optimizer.step()
        task.model.eval()
        with torch.no_grad():
            sum(task.loss(task.model(images), labels).item() for images, labels in DataLoader(task.val, BATCH))
        ends.append(time.time())
    return len(task.train) * (given.epochs - 1) / (ends[-1] - ends[0])


def with_raykiln(given: argparse.Namespace) -> float:
    job = {
        "kind": "torch",
        "task": f"{Path(__file__).resolve()}:build",
        "params": {"file": os.path.abspath(given.file), "augmented": given.augmented},
        "resources": {"cpus_per_worker": given.threads, "gpus_per_worker": 0},
        "optimizer": {"lr": RATE},
        "train": {"epochs": given.epochs, "batch": BATCH},
    }
    with tempfile.TemporaryDirectory() as storage:
        run = raykiln.run(job, local=not given.ray, storage=storage)
        ends = [each.time for each in JournalReader(run.folder.metrics).new_entries() if "val/loss" in each.metrics]
        samples: int = run.record.plan["train_samples"]
    return samples * (given.epochs - 1) / (ends[-1] - ends[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--augmented", action="store_true", help="shift each training image at random")
    parser.add_argument("--ray", action="store_true", help="use a worker of the embedded cluster, and not --local")
    parser.add_argument("--side", choices=["plain", "raykiln"], help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        print(json.dumps({"plain": plain, "raykiln": with_raykiln}[given.side](given)))
        sys.exit()

    def measured(side: str) -> float:
        return float(subprocess.check_output([sys.executable, *sys.argv, "--side", side], text=True).split()[-1])

    rounds = [(measured("plain"), measured("raykiln")) for _ in range(given.rounds)]
    theirs, ours = (statistics.median(each) for each in zip(*rounds, strict=True))
    ratios = sorted(own / other for other, own in rounds)
    print(f"{given.threads} threads: plain loop {theirs:,.0f} samples/s; Raykiln {ours:,.0f} samples/s")
    print(f"ratio: {statistics.median(ratios):.3f} (from {ratios[0]:.3f} to {ratios[-1]:.3f} in {len(ratios)} rounds)")
