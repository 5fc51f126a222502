"""A worker's peak memory in real runs of jobs/mesh/million-points.yaml, beside the plan's estimate.

python benchmarks/mesh_memory.py [PART OF A NAME]... Each run is two steps of one mesh, and a validation.
"""

import sys
import tempfile
from pathlib import Path

import raykiln
from raykiln.kinds.mesh.data.synth import write_ellipsoids

JOB = Path(__file__).parents[1] / "jobs/mesh/million-points.yaml"
ALONE = {"resources.workers": 1, "train.shards": 1}
CASES = {
    "a million points, two shards": (1_000_000, {}),
    "a million points, unsharded": (1_000_000, ALONE),
    "2,000 points": (2_000, ALONE),
    "100,000 points, fp32": (100_000, ALONE | {"train.precision": "fp32"}),
    "100,000 points, recomputed": (100_000, ALONE | {"train.activation_checkpointing": True}),
    "20,000 points, width 256": (20_000, ALONE | {"model.width": 256, "model.heads": 8}),
}


def main(scratch: Path, wanted: list[str]) -> None:
    print("| Case | Peak, MiB | Planned, MiB | Planned over peak |\n|---|---|---|---|")
    for name, (points, changes) in CASES.items():
        if wanted and not any(part in name for part in wanted):
            continue
        if not (folder := scratch / str(points)).exists():
            list(write_ellipsoids(folder, points=points, train=1, val=1))
        given = {"data.train": str(folder / "train"), "data.val": str(folder / "val"), "train.batch": 1} | changes
        planned = raykiln.check(JOB, given).plan["memory_per_worker_mib"]
        peak = raykiln.run(JOB, given, storage=scratch / "runs").result["peak_memory_mib"]
        print(f"| {name} | {peak:,.0f} | {planned:,} | {planned / peak:.2f} |", flush=True)


if __name__ == "__main__":
    raykiln.up(cpus=2)
    try:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary), sys.argv[1:])
    finally:
        raykiln.down()
