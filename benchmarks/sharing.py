"""The time and the peak memory of `pack` and `unpack` on a run with a large checkpoint, over Python's zip command.

python benchmarks/sharing.py [MIB], on an idle machine. The default is over 4 GiB, where a zip needs its 64-bit form.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from raykiln.checks.job import load_job
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import NOWHERE, AttemptRecord, Record
from raykiln.storage.store import Store

ZIP = "import sys, zipfile\nwith zipfile.ZipFile(sys.argv[1], 'w') as archive: archive.write(sys.argv[2], 'weights')"


def make_run(storage: Path, mebibytes: int) -> Store:
    """Returns its checkpoint's folder."""
    folder = RunFolder(Store(storage / "run"))
    job = load_job({"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}})
    facts = {"id": "run", "name": "run", "kind": job.job.kind, "entry": job.entry, "created_at": 1}
    record = Record(**facts, submission=NOWHERE, attempts=[AttemptRecord(number=1, queued_at=1)])
    folder.write_job(job.job)
    folder.write_record(record.ended("stopped", None, 2))
    (store := folder.checkpoints.folder(1, 1)).write_chunks("weights", [os.urandom(1 << 20)] * mebibytes)
    folder.checkpoints.commit(1, 1, {"weights": store.digest("weights")}, {}, keep=1)
    return store


def cost(folder: str, *words: str) -> tuple[float, float]:
    """Seconds, and MiB at the peak."""
    started, env = time.monotonic(), os.environ | {"RAYKILN_HOME": f"{folder}/home"}
    with subprocess.Popen(
        [sys.executable, *words], cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed")
    return time.monotonic() - started, usage.ru_maxrss / 1024


def measure(mebibytes: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        here, checkpoint = Store(Path(folder)), make_run(Path(folder, "mine"), mebibytes)
        costs = {"zip": cost(folder, "-c", ZIP, "peer.zip", str(checkpoint / "weights"))}
        costs["unzip"] = cost(folder, "-m", "zipfile", "-e", "peer.zip", "peer")
        here.remove("peer.zip")
        here.remove("peer")
        costs["pack"] = cost(folder, "-m", "raykiln", "pack", "mine/run", "-o", "run.zip")
        costs["unpack"] = cost(folder, "-m", "raykiln", "unpack", "run.zip", "--no-sync")
        return costs


if __name__ == "__main__":
    small, large = measure(1), measure(size := int(sys.argv[1]) if sys.argv[1:] else 4200)
    for own, peer in (("pack", "zip"), ("unpack", "unzip")):
        (seconds, peak), (peers, _) = large[own], large[peer]
        print(
            f"{own} of {size:,} MiB: {seconds:.1f} s, {seconds / peers:.1f} times {peer}; "
            f"peak {peak:.0f} MiB, {peak / small[own][1]:.2f} times that on 1 MiB"
        )
