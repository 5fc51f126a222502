"""Accuracy in poses that training never saw, beside the baselines, and the time of a default run on Ray.

python benchmarks/image_steerable.py IMAGES [digits|longer_cnn|cells|furniture|rods|fibres]

IMAGES has {digits,blood_cells,modelnet10}_{train,test}.npz.
"""

import sys
import tempfile
import time
from pathlib import Path

import drawings
import numpy as np
from local_runs import SEEDS, by_arm, run
from seeds import JOBS, spread

import raykiln

ONE_THREAD = {"resources.cpus_per_worker": 1}


def job_on(folder: Path, name: str) -> dict:
    return {"kind": "image.steerable", "data": {key: str(folder / f"{name}_{key}.npz") for key in ("train", "test")}}


def show(name: str, runs: list) -> None:
    for metric in (each for each in runs[0].result if each.startswith("test_") or each == "parameters"):
        for arm, values in by_arm(runs, metric).items():
            print(name, metric, arm, spread(values, 3))
    print(name, "equivariance_error", max(each.result["equivariance_error"] for each in runs), flush=True)


def digits(images: Path, scratch: Path) -> None:
    """The first run also starts Ray and MLflow."""
    runs, seconds = [], []
    for seed in SEEDS:
        started = time.monotonic()
        runs.append(raykiln.run(job_on(images, "digits"), {"seed": seed}, notify=lambda text: None))
        seconds.append(time.monotonic() - started)
    show("digits", runs)
    print("digits seconds", spread(seconds, 0))


def longer_cnn(images: Path, scratch: Path) -> None:
    """An ordinary CNN's step is over twice as quick, so it gets three times the steps."""
    changes = {"model.steerable": False, "train.turns": True, "optimizer.lr": 1e-3, "train.epochs": 18}
    show("longer CNN", [run(job_on(images, "digits"), seed=seed, **changes, **ONE_THREAD) for seed in SEEDS])


def cells(images: Path, scratch: Path) -> None:
    """Photographs in colour."""
    show("cells", [run(job_on(images, "blood_cells"), seed=seed) for seed in SEEDS])


def furniture(images: Path, scratch: Path) -> None:
    """Volumes of real things, all upright."""
    show("furniture", [run(job_on(images, "modelnet10"), seed=seed) for seed in SEEDS])


def rods(images: Path, scratch: Path) -> None:
    """The test rods are drawn anew, each in a random pose."""
    np.savez(test := scratch / "rods.npz", **drawings.shapes(300, 1, 3, 16, any_pose=True))
    show("rods", [run(JOBS / "image/rods.yaml", seed=seed, **{"data.test": str(test)}, **ONE_THREAD) for seed in SEEDS])


def fibres(images: Path, scratch: Path) -> None:
    """Segmentation in 3D."""
    for seed, (key, count) in enumerate({"train": 60, "test": 30}.items()):
        np.savez(scratch / f"fibres_{key}.npz", **drawings.fibres(count, seed, 3, 16))
    changes = {"train.steps": 150, "train.batch": 4, "baselines": "cnn_augmented"} | ONE_THREAD
    show("fibres", [run(job_on(scratch, "fibres"), seed=seed, **changes) for seed in SEEDS])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in (digits, longer_cnn, cells, furniture, rods, fibres):
            if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
                part(Path(sys.argv[1]), Path(folder))
