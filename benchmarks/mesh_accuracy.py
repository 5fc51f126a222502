"""Train Transolver++ and the original on three data sets, over several seeds, and print a Markdown table.

python benchmarks/mesh_accuracy.py [--seeds 3]. The real sets are looked for in RAYKILN_TEST_DATA.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import raykiln
from raykiln.kinds.mesh.data.synth import write_ellipsoids

ROOT = Path(__file__).parents[1]
VARIANTS = {"Transolver++": {}, "Original": {"model.adaptive_temperature": False, "model.gumbel": False}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    pde = Path(os.environ.get("RAYKILN_TEST_DATA") or ROOT.parent / "shared/data") / "mesh/pde"

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAYKILN_HOME"] = scratch
        list(write_ellipsoids(Path(scratch), points=2000, train=64, val=8))
        jobs = {"ellipsoids": {"data.train": f"{scratch}/train", "data.val": f"{scratch}/val"}}
        if pde.is_dir():
            jobs["darcy-16"] = {"data.train": pde / "darcy_train_16.npz", "data.val": pde / "darcy_test_16.npz"}
            jobs["transonic-airfoil"] = {"data.train": pde / "naca0012_transonic_surface.npz"}
        else:
            print(f"Skipping the real sets: {pde} is missing.")

        scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        try:
            for job, data in jobs.items():
                path = ROOT / f"jobs/mesh/{job}.yaml"
                runs = [
                    (variant, raykiln.submit(path, {**data, **switches, "seed": seed, "resources.workers": 1}))
                    for seed in seeds
                    for variant, switches in VARIANTS.items()
                ]
                for variant, run in runs:
                    result = run.wait().raise_if_failed().result or {}
                    found = {
                        f"{job}: {name.removeprefix('val_rel_l2_')}": value
                        for name, value in result.items()
                        if name.startswith("val_rel_l2_")
                    }
                    if job == "darcy-16":
                        finer = raykiln.load_model(run).evaluate({pde / "darcy_test_32.npz": {}})
                        found[f"{job}: y at 32 x 32"] = finer["rel_l2"]
                    print(variant, found, flush=True)
                    for row, value in found.items():
                        scores[row][variant].append(value)
        finally:
            raykiln.down()

    print(f"\n| Relative L2: mean (range) | {' | '.join(VARIANTS)} |\n|---|---|---|")
    for row, variants in scores.items():
        cells = (f"{statistics.mean(each):.4f} ({min(each):.4f} to {max(each):.4f})" for each in variants.values())
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
