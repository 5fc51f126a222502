"""`llm.plugin` beside its baselines, with its defaults, on DistilGPT-2 and the E2E rows in RAYKILN_TEST_DATA.

    python benchmarks/llm_plugin.py sample   # 500 random training rows; all rows of 40 other prompts validate
    python benchmarks/llm_plugin.py head     # the file's first 500 rows in all, which the job splits itself
    python benchmarks/llm_plugin.py time     # what the processor adds to `generate`

Words such as `bleu.prompts=0` change the job.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import pandas
from seeds import JOBS, spread

import raykiln

E2E = Path(os.environ.get("RAYKILN_TEST_DATA") or JOBS.parents[1] / "shared/data") / "e2e/devel-fixed.no-ol.csv"
TRAIN_ROWS, VAL_PROMPTS = 500, 40


def job_on(folder: Path, **frames: pandas.DataFrame) -> dict:
    for key, frame in frames.items():
        frame.to_csv(folder / f"{key}.csv", index=False)
    data = {key: str(folder / f"{key}.csv") for key in frames} | {"prompt_field": "mr", "completion_field": "ref"}
    return {"kind": "llm.plugin", "base": "distilbert/distilgpt2", "data": data}


def sample(folder: Path) -> dict:
    rows = pandas.read_csv(E2E)
    held_out = rows.mr.isin(rows.mr.drop_duplicates().sample(VAL_PROMPTS, random_state=0))
    return job_on(folder, files=rows[~held_out].sample(TRAIN_ROWS, random_state=0), val_files=rows[held_out])


def head(folder: Path) -> dict:
    return job_on(folder, files=pandas.read_csv(E2E).head(TRAIN_ROWS))


def quality(job: dict, overrides: list[str], seeds: int, storage: Path) -> None:
    scores = []
    for seed in range(seeds):
        run = raykiln.run(job, [*overrides, f"seed={seed}"], storage=storage, local=True)
        scores.append({"plugin": run.result, **run.result["baselines"]})
        print(f"seed {seed}: {run.result}", flush=True)
    print(run.record.plan, "\n\n| Model | `val_loss` | `bleu` |\n|---|---|---|")
    for name, first in scores[0].items():
        cells = (spread([each[name][key] for each in scores]) if key in first else "" for key in ("val_loss", "bleu"))
        print(f"| `{name}` | {' | '.join(cells)} |")


def timing(folder: Path) -> None:
    rows = pandas.read_csv(E2E).sample(64, random_state=0)
    quick = ["baselines=[]", "bleu.prompts=0", "train.epochs=1"]
    plugin = raykiln.load_model(raykiln.run(job_on(folder, files=rows), quick, storage=folder / "runs", local=True))
    inputs = plugin.encode(rows.mr.head(8).tolist())
    processors = {"base": [], "plugin": [plugin.logits_processor(inputs, plugin.coder.tokenizer)]}
    seconds = {name: [] for name in processors}
    for _ in range(3):
        for name, each in processors.items():
            began = time.perf_counter()
            plugin.network.generate(**inputs, logits_processor=each, max_new_tokens=32, pad_token_id=0)
            seconds[name].append(time.perf_counter() - began)
    base, steered = (statistics.median(each) for each in seconds.values())
    print(f"8 prompts, 32 new tokens: {base:.2f} s alone, {steered:.2f} s with the plugin, {steered / base:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["sample", "head", "time"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--storage", type=Path, help="keep the runs here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.what == "time":
            return timing(Path(scratch))
        job = {"sample": sample, "head": head}[given.what](Path(scratch))
        return quality(job, given.overrides, given.seeds, given.storage or Path(scratch, "runs"))


if __name__ == "__main__":
    main()
