"""What `raykiln.testing` needs of `script`."""

from pathlib import Path
from typing import Any

_SCRIPT = '''\
"""Noisy gradient descent on x², which saves after each step."""
import argparse, json, os, pathlib, random, time
import raykiln

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
file = pathlib.Path(os.environ["RAYKILN_CHECKPOINT_DIR"], "state.json")
done, x = json.loads(file.read_text()) if file.exists() else (0, 1.0)
for step in range(done + 1, 9):
    x -= options.lr * (2 * x + random.Random(f"{options.seed} {step}").gauss())
    raykiln.log({"val/loss": x * x}, step=step)
    file.with_suffix(".new").write_text(json.dumps([step, x]))
    file.with_suffix(".new").replace(file)
    time.sleep(0.05)
'''


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    (folder / "train.py").write_text(_SCRIPT, encoding="utf-8")
    return {"template": {}, "seeded": {"command": "python train.py --lr {lr} --seed {seed}", "steps": 8}}
