"""What release 0.1.0 stored: stopped runs, the same jobs run to their end, and their exports and registered models."""

import shutil
from pathlib import Path

import numpy as np
import pandas

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"


def copy_released(folder):
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)
    for path in (*folder.glob("*/*/job.yaml"), *folder.glob("*/*/run.json")):
        path.write_text(path.read_text().replace("/FIXTURE", str(folder)))
    return folder


def served_input(name):
    mesh = np.load(FIXTURES / "data/0.npz")
    return {
        "llm": pandas.DataFrame({"prompt": ["the "]}),
        "mesh": {key: mesh[key].astype(float) for key in ("points", "normals")},
        "psro": pandas.DataFrame({"seat": [0, 1]}),
        "robust-rl": np.arange(3),
    }[name]
