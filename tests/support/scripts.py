"""Small scripts as jobs."""

import contextlib
import textwrap
from pathlib import Path

import psutil
import yaml

JOBS = Path(__file__).parents[2] / "jobs/script"
NO_NAME_SERVER = {"RES_OPTIONS": "attempts:0"}
"""PyTorch's rendezvous client asks the name server who 127.0.0.1 is."""

_PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
import raykiln

RANK, AGAIN = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
CHECKPOINTS, OUT = Path(os.environ["RAYKILN_CHECKPOINT_DIR"]), Path(os.environ["RAYKILN_OUTPUT_DIR"])


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


"""


def script_job(folder, text, /, **values):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(_PRELUDE + textwrap.dedent(text))
    job = {"kind": "script", "command": "python train.py", "env": {"vars": NO_NAME_SERVER}, **values}
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False
