"""`ls` and finding a run among many, on a disk and in MinIO: seconds of the whole process, and requests to the bucket.

python benchmarks/many_runs.py [RUNS], on an idle machine. The peer is `ls` of an empty storage.
A tenth of the runs have failed. To save time, those in the bucket have only their record and their settings, but for
the newest, which are the ones that are shown.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from raykiln.checks.job import load_job
from raykiln.runs.folder import MirrorState
from raykiln.runs.index import read_each
from raykiln.runs.journal import Progress
from raykiln.storage.store import Store, open_store
from support.runs import make_run
from support.s3 import minio

JOB = {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}, "tags": {"team": "red"}}
WHOLE_IN_BUCKET = 100
# Every request passes `one_try`, which asks for the node's credentials first.
COUNTING = """
import atexit, itertools, sys
from raykiln.cli.app import main
counter = itertools.count()
if sys.argv[-1].startswith("s3://"):
    from raykiln.storage import aws_credentials as keys
    prefer = keys.prefer_the_nodes
    keys.prefer_the_nodes = lambda: (next(counter), prefer())
atexit.register(lambda: print(next(counter), file=sys.stderr))
main()
"""


def model_files(folder: Path) -> dict[str, bytes]:
    run = make_run(folder, load_job(JOB).job, "model", status="succeeded")
    run.leases.claim(1)
    run.leases.release(1)
    run.write_mirror_state(MirrorState("0" * 32, "1"))
    with run.journal(1) as journal:
        journal.log(1, {"loss": 1.0})
        journal.set_progress(Progress(1, 1))
    return {name: run.store.read(name) for name in run.store.files()}


def fill(storage: Store, files: dict[str, bytes], count: int) -> None:
    model, now = json.loads(files["run.json"]), time.time()

    def add(number: int) -> None:
        store = storage / f"{number:05}abcde"
        record = model | {"id": store.name, "name": f"job-{number // 5}", "created_at": now - 60 * (count - number)}
        record |= {"status": "failed"} if number % 10 == 0 else {}
        whole = not storage.remote or number >= count - WHOLE_IN_BUCKET
        for name in files if whole else ["run.json", "control/resolved.json"]:
            data = json.dumps(record).encode() if name == "run.json" else files[name]
            if name == "mlflow.json":
                data = json.dumps({"run_id": f"{number:032x}", "experiment_id": "1"}).encode()
            elif name.startswith("control/leases/"):
                data = json.dumps(json.loads(data) | {"place": str(store / "control/leases")}).encode()
            store.write(name, data, durable=False)

    read_each(storage, add, range(count))


def measure(storage: Store, home: Path, words: str) -> tuple[float, int]:
    command = [sys.executable, "-c", COUNTING, *words.split(), "--storage", str(storage)]
    started, env = time.perf_counter(), os.environ | {"RAYKILN_HOME": str(home)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, int(done.stderr.split()[-1])


def report(title: str, storage: Store, scratch: Path, cases: list[tuple[str, str, str]]) -> None:
    """Each case has a label, the account that runs it, and its command."""
    peer = min(measure(storage.parent / "empty", scratch / "peer", "ls")[0] for _ in range(2))
    print(f"\n{title}; an empty storage takes {peer:.2f} s")
    for label, account, words in cases:
        seconds, requests = measure(storage, scratch / account, words)
        counted = f"{requests:7,} requests" * storage.remote
        print(f"  {label or words:36}{seconds:6.2f} s {seconds / peer:6.1f} x {counted}", flush=True)


def main(runs: int = 10_000) -> None:
    cases = [
        ("ls, with no index", "ann", "ls"),
        ("", "ann", "ls"),
        ("ls, another account's first", "bob", "ls"),
        ("", "ann", "ls --name job-1*"),
        ("", "ann", "ls --status running"),
        ("status NAME", "ann", "status job-1"),
        ("status PREFIX", "ann", "status 00007"),
        ("status MLFLOW_ID, of a recent run", "ann", f"status {runs - 20:032x}"),
    ]
    tags = [("ls --tag team=red, the first time", "ann", "ls --tag team=red"), ("", "ann", "ls --tag team=red")]
    with tempfile.TemporaryDirectory(prefix="many-runs-") as name:
        scratch = Path(name)
        os.environ |= {"RAYKILN_HOME": str(scratch / "home"), "AWS_EC2_METADATA_DISABLED": "true"}
        ended = model_files(scratch / "ended")
        fill(disk := Store(scratch / "disk"), ended, runs)
        report(f"{runs:,} runs on a disk", disk, scratch, [*cases, *tags, ("", "ann", "ls --json")])
        (server := scratch / "s3").mkdir()
        with minio(server) as variables:
            for each in [each for each in os.environ if each.startswith("AWS_")]:
                del os.environ[each]
            os.environ |= variables | {"AWS_EC2_METADATA_DISABLED": "true"}
            fill(bucket := open_store("s3://runs/team"), ended, runs)
            report(f"{runs:,} runs in MinIO", bucket, scratch, cases)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
