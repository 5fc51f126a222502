"""Ray's command line, without the server for ray:// clients unless a port is given for it.

Raykiln has no use for that server. It binds its port seconds after the head has begun to answer, and if it fails,
`ray start --block` ends the whole head. Ray leaves it out only where its dependencies are missing.

The node also starts its workers with `quick_setup_worker.py`, and a head keeps its queue's dispatcher up.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from ray._private import ray_constants
from ray.scripts import scripts

from raykiln.runs.folder import SCHEDULER_JOB_VARIABLE
from raykiln.services import quick_setup_worker


def keep_dispatching(address_file: Path) -> None:
    command = [sys.executable, "-m", "raykiln.queue.dispatcher", str(address_file)]
    while True:
        # It ends when this process does, as its input is closed then.
        with subprocess.Popen(command, stdin=subprocess.PIPE) as own:
            own.wait()
        time.sleep(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--temp-dir", type=Path)
    parser.add_argument("--head", action="store_true")
    if (given := parser.parse_known_args()[0]).head and SCHEDULER_JOB_VARIABLE not in os.environ:
        threading.Thread(target=keep_dispatching, args=[given.temp_dir / "ray_current_cluster"], daemon=True).start()
    vars(scripts)["get_ray_client_dependency_error"] = ImportError
    ray_constants.SETUP_WORKER_FILENAME = quick_setup_worker.__file__  # Ray joins it to a folder, and it is absolute.
    scripts.main()
