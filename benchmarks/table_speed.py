"""How long a table takes to read, beside pandas, and how much memory it takes to stream.

python benchmarks/table_speed.py [ROWS], on an idle machine. The default is a million rows. Arrow gets one thread.
"""

import functools
import multiprocessing.forkserver
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from raykiln.data.reading import read_chunks, read_table
from raykiln.data.settings import PredictiveData
from raykiln.data.splits import load_splits
from raykiln.data.writing import write_table

ROUNDS = 3


def sample(rows: int) -> pd.DataFrame:
    """Five columns of fractions, one with gaps, two of whole numbers and three of text."""
    random = np.random.default_rng(0)
    columns = {f"x{index}": random.normal(0, 100, rows).round(4) for index in range(5)}
    columns["x4"][random.random(rows) < 0.1] = np.nan
    columns |= {"age": random.integers(18, 90, rows), "income": random.integers(0, 10**6, rows)}
    columns["city"] = random.choice(["Lyon", "Porto", "Washington, D.C.", "Kraków"], rows)
    columns["label"] = random.choice(["yes", "no"], rows)
    return pd.DataFrame(columns | {"id": [f"row-{index}" for index in range(rows)]})


def seconds(action) -> float:
    times = []
    for _ in range(ROUNDS):
        started = time.process_time()
        action()
        times.append(time.process_time() - started)
    return min(times)


def peak_mib_of_a_copy(source: Path, target: Path) -> float:
    write_table(target, read_chunks(source), overwrite=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(rows: int, folder: Path) -> None:
    pyarrow.set_cpu_count(1)
    frame, european = sample(rows), {"sep": ";", "decimal": ","}
    forms = {
        "commas.csv": (functools.partial(frame.to_csv, index=False), pd.read_csv),
        "decimal-commas.csv": (
            functools.partial(frame.to_csv, index=False, **european),
            functools.partial(pd.read_csv, **european),
        ),
        "rows.jsonl": (
            functools.partial(frame.to_json, orient="records", lines=True),
            functools.partial(pd.read_json, lines=True),
        ),
        "rows.parquet": (frame.to_parquet, pd.read_parquet),
    }
    print(f"{rows:,} rows of {frame.shape[1]} columns, in seconds of CPU")
    for name, (write, read) in forms.items():
        write(path := folder / name)
        ours, theirs = seconds(functools.partial(read_table, path)), seconds(functools.partial(read, path))
        print(f"  {name:20} read_table {ours:6.2f}   pandas {theirs:6.2f}   ratio {ours / theirs:.2f}", flush=True)
    data = PredictiveData(train=str(folder / "commas.csv"), target="x0")
    print(f"  Read, split and preprocessed: {seconds(lambda: load_splits(data)):.2f}")

    print("Peak memory of read_chunks into write_table, in MiB")
    frame[: rows // 4].to_csv(folder / "quarter.csv", index=False)
    for name in ("quarter.csv", "commas.csv"):
        # A process that is spawned from this one would start with this one's peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            print(f"  {name:20} {pool.submit(peak_mib_of_a_copy, folder / name, folder / 'copy.csv').result():.0f}")


if __name__ == "__main__":
    multiprocessing.forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, Path(scratch))
