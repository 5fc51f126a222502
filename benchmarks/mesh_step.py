"""Time a training step of our Transolver++ beside a direct, untiled one, all in one run.

python benchmarks/mesh_step.py [--rounds 7] [--small]. Run it on an idle machine with two cores or more.
Width 64, 4 layers, 4 heads, 32 slices; forward and backward; one thread per process.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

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

SMALL, LARGE = 100_000, 1_000_000

Case = tuple[str, bool, int, int]
"""The implementation, bf16, points and shards."""


def step_seconds(world: World, case: Case) -> float:
    """One step. With one shard, the second process sleeps in the barrier."""
    name, bf16, points, shards = case
    own = world.shard_share(points) if shards > 1 else range(points)
    group = world.shard_group if shards > 1 and name == "ours" else None
    model, features, targets = Transolver(Shape(6, 1)), torch.randn(1, len(own), 6), torch.randn(1, len(own), 1)
    dist.barrier()
    started = time.perf_counter()
    if world.rank < shards:
        with torch.autocast("cpu", torch.bfloat16, bf16):
            if name == "direct":
                outputs = direct_forward(model, features)
            else:
                outputs = model(features, noise=Noise([0], [own.start]), group=group)
        (sum_over_shards((outputs.float() - targets).square().sum(), group) / points).backward()
        if group:
            dist.all_reduce(torch.cat([tensor.grad.flatten() for tensor in model.parameters()]), group=group)
    dist.barrier()
    return time.perf_counter() - started


def measure(world: World, cases: list[Case], rounds: int) -> dict[Case, list[float]]:
    """The cases take turns, so that a slow minute of the machine falls on all of them."""
    world = world.in_groups(2)
    seconds: dict[Case, list[float]] = {case: [] for case in cases}
    for name, bf16, _, shards in cases:
        step_seconds(world, (name, bf16, 10_000, shards))
    for number in range(rounds):
        for case in cases:
            if case[2] == SMALL or number % 2:
                seconds[case].append(step_seconds(world, case))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="2 or more. Every second one includes a million points.")
    parser.add_argument(
        "--small", action="store_true", help="Leave out a million points, which takes most of the time."
    )
    options, usual = parser.parse_args(), has_fast_bf16(torch.device("cpu"))
    cases = [(name, bf16, SMALL, 1) for bf16 in sorted({False, usual}) for name in ("direct", "ours")]
    cases += [("ours", usual, SMALL, 2), ("unconnected halves", usual, SMALL, 2)]
    cases += [] if options.small else [("ours", usual, LARGE, 1), ("ours", usual, LARGE, 2)]
    seconds = on_processes(2, measure, cases, options.rounds)[0]
    median = {case: statistics.median(each) for case, each in seconds.items()}

    print("| Implementation | Precision | Points | Shards | Seconds: median (range) |\n|---|---|---|---|---|")
    for (name, bf16, points, shards), each in seconds.items():
        spread = f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"
        print(f"| {name} | {'bf16' if bf16 else 'fp32'} | {points:,} | {shards} | {spread} |")
    ours = median["ours", usual, SMALL, 1]
    ratios = {
        "Ours as it runs by default, against direct fp32": median["direct", False, SMALL, 1] / ours,
        "Ours against direct, both in fp32": median["direct", False, SMALL, 1] / median["ours", False, SMALL, 1],
        "Ours against direct, both at the default precision": median["direct", usual, SMALL, 1] / ours,
        "Two shards against one, at 100,000 points": ours / median["ours", usual, SMALL, 2],
        "The machine's limit: two unconnected halves against one": ours / median["unconnected halves", usual, SMALL, 2],
    }
    if large := median.get(("ours", usual, LARGE, 1)):
        ratios["Time per point at 1,000,000 over that at 100,000"] = large / ours * SMALL / LARGE
        ratios["Two shards against one, at 1,000,000 points"] = large / median["ours", usual, LARGE, 2]
    print("\n| Ratio | |\n|---|---|")
    for name, ratio in ratios.items():
        print(f"| {name} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
