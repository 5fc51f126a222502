"""Time a training step of our Transolver++ beside a direct, untiled one, and on two shards, in rounds.

python benchmarks/mesh_step.py [--rounds 3] [--avx2] [--million]. Run it on an idle machine with two cores or more.
100,000 points, width 64, 4 layers, 4 heads, 32 slices; forward and backward; one thread per process.

Page faults can be half of the direct model's time. So all is measured twice: with glibc's usual settings, and with
settings under which it never gives memory back, which leaves the arithmetic.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from raykiln.engines.gradient.hardware import has_fast_bf16
from raykiln.engines.gradient.process_groups import World
from raykiln.kinds.mesh.model.noise import Noise
from raykiln.kinds.mesh.model.shape import Shape
from raykiln.kinds.mesh.model.tiling import sum_over_shards
from raykiln.kinds.mesh.model.transolver import Transolver
from support.direct_transolver import direct_forward
from support.distributed import on_processes

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
NO_FAULTS = {"MALLOC_MMAP_THRESHOLD_": 1 << 30, "MALLOC_TRIM_THRESHOLD_": 1 << 40, "MALLOC_TOP_PAD_": 1 << 28}
MOST_WARM_UPS = 6


class Case(NamedTuple):
    name: str
    bf16: bool = False
    shards: int = 1
    points: int = 100_000


def step_seconds(world: World, model: Transolver, case: Case) -> float:
    """One step. With one shard, the second process sleeps in the barrier."""
    own = world.shard_share(case.points) if case.shards > 1 else range(case.points)
    group = world.shard_group if case.shards > 1 and case.name == "ours" else None
    features, targets = torch.randn(1, len(own), 6), torch.randn(1, len(own), 1)
    model.zero_grad()
    dist.barrier()
    started = time.perf_counter()
    if world.rank < case.shards:
        with torch.autocast("cpu", torch.bfloat16, case.bf16):
            if case.name == "direct":
                outputs = direct_forward(model, features)
            else:
                outputs = model(features, noise=Noise([0], [own.start]), group=group)
        (sum_over_shards((outputs.float() - targets).square().sum(), group) / case.points).backward()
        if group:
            dist.all_reduce(torch.cat([tensor.grad.flatten() for tensor in model.parameters()]), group=group)
    dist.barrier()
    return time.perf_counter() - started


def warm_up(world: World, model: Transolver, case: Case, until_no_faults: bool) -> None:
    """A run's first step touches its memory for the first time. A heap takes a few steps to reach its full size."""
    for _ in range(MOST_WARM_UPS if until_no_faults else 1):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_stime
        seconds = step_seconds(world, model, case)
        if max(world.gather([(resource.getrusage(resource.RUSAGE_SELF).ru_stime - before) / seconds])[0]) < 0.02:
            return


def measure(world: World, cases: list[Case], rounds: int, no_faults: bool) -> list[list[float]]:
    """Each case's seconds in each round. They take turns, so that a slow minute of the machine falls on all."""
    world, model = world.in_groups(2), Transolver(Shape(6, 1))
    for case in cases:
        warm_up(world, model, case, no_faults)
    by_round = [[step_seconds(world, model, case) for case in cases] for _ in range(rounds)]
    return [list(each) for each in zip(*by_round, strict=True)]


def without_faults(cases: list[Case], rounds: int) -> list[list[float]]:
    """In a new process, as glibc reads its settings at the start."""
    command = [sys.executable, __file__, "--rounds", str(rounds), "--only", json.dumps(cases)]
    environment = os.environ | {name: str(value) for name, value in NO_FAULTS.items()}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def show(title: str, cases: list[Case], timings: list[list[float]], ratios: dict[str, tuple[Case, Case]]) -> None:
    seconds = dict(zip(cases, timings, strict=True))
    print(f"\n| {title} | Each round |\n|---|---|")
    for case, each in seconds.items():
        label = f"{case.name}, {'bf16' if case.bf16 else 'fp32'}, {case.points:,} points in {case.shards}"
        print(f"| {label} | {', '.join(f'{value:.2f}' for value in each)} s |")
    for name, (slow, fast) in ratios.items():
        if slow in seconds and fast in seconds:
            found = [one / other for one, other in zip(seconds[slow], seconds[fast], strict=True)]
            print(f"| {name} | {', '.join(f'{ratio:.2f}x' for ratio in found)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="As on a CPU that has only AVX2.")
    parser.add_argument("--million", action="store_true", help="Also a million points, which takes some minutes.")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        cases = [Case(*each) for each in json.loads(options.only)]
        print(json.dumps(on_processes(2, measure, cases, options.rounds, True)[0]))
        return

    os.environ.update(AVX2 if options.avx2 else {})  # For the processes that measure.
    bf16 = has_fast_bf16(torch.device("cpu")) and os.environ.get("ATEN_CPU_CAPABILITY") != "avx2"
    ours, sharded, halves = Case("ours", bf16), Case("ours", bf16, 2), Case("unconnected halves", bf16, 2)
    million, sharded_million = ours._replace(points=10**6), sharded._replace(points=10**6)
    ratios = {
        "Ours over direct, in fp32": (Case("direct"), Case("ours")),
        "Ours over direct, in bf16": (Case("direct", True), Case("ours", True)),
        "Two shards over one": (ours, sharded),
        "The machine's limit: two unconnected halves over one": (ours, halves),
        "Two shards over one, at a million points": (million, sharded_million),
    }
    alone = [Case(name, lowered) for lowered in sorted({False, bf16}) for name in ("direct", "ours")]
    cases = [*alone, sharded, halves, *[million, sharded_million] * options.million]
    show("glibc's usual settings", cases, on_processes(2, measure, cases, options.rounds, False)[0], ratios)
    show("Without page faults", alone, without_faults(alone, options.rounds), ratios)


if __name__ == "__main__":
    main()
