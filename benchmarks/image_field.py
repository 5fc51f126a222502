"""PSNR on the hidden pixels beside biharmonic inpainting, and the memory that a large image takes.

python benchmarks/image_field.py IMAGES [small|photographs|memory]

IMAGES has camera_128.png with mask_128_half.png and mask_128_blocks.png, and chelsea.png and gravel.png.
"""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import drawings
import numpy as np
from local_runs import SEEDS, by_arm, run
from PIL import Image
from seeds import spread


def job_on(image: Path, mask: Path) -> dict:
    data = {"image": str(image), "mask": str(mask), "test": str(image)}
    return {"kind": "image.field", "data": data, "resources": {"cpus_per_worker": 1}}


def show(name: str, runs: list) -> None:
    for metric in ("test_psnr", "val_psnr"):
        for arm, values in by_arm(runs, metric).items():
            print(name, metric, arm, spread(values))
    print(name, "chose", [(each.result["finest"], each.result["kar_weight"]) for each in runs], flush=True)


def small(images: Path, scratch: Path) -> None:
    for name in ("half", "blocks"):
        job = job_on(images / "camera_128.png", images / f"mask_128_{name}.png")
        show(name, [run(job, seed=seed) for seed in SEEDS])


def photographs(images: Path, scratch: Path) -> None:
    """Each seed has its own mask, which hides half of the pixels."""
    for name in ("chelsea", "gravel"):
        image, runs = images / f"{name}.png", []
        for seed in SEEDS:
            Image.fromarray(drawings.holes(Image.open(image).size[::-1], seed, 0.5)).save(mask := scratch / "mask.png")
            runs.append(run(job_on(image, mask), seed=seed))
        show(name, runs)


def peak_mib(job: dict, seed: int) -> float:
    """Of a whole run in this process. Every step takes the same memory, so a few will do."""
    run(job, seed=seed, **{"train.steps": 3, "model.finest": 1})
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def memory(images: Path, scratch: Path) -> None:
    Image.fromarray(np.tile(Image.open(images / "chelsea.png"), (7, 5, 1))[:2048, :2048]).save(scratch / "large.png")
    Image.fromarray(drawings.holes((2048, 2048), 0, 0.5)).save(scratch / "mask.png")
    job = job_on(scratch / "large.png", scratch / "mask.png")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print("MiB at 2,048 x 2,048 in colour", spread(pool.map(peak_mib, [job] * len(SEEDS), SEEDS), 0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in (small, photographs, memory):
            if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
                part(Path(sys.argv[1]), Path(folder))
