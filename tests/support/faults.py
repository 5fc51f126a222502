"""Wait for the moment of a fault, and cause a full disk or a lack of memory."""

import time

from support.cli import eventually


def at_step(run, step, attempt=1):
    def reached():
        assert run.refresh().record.active, run.reason
        return run.progress and run.progress.attempt == attempt and run.step >= step

    eventually(reached)
    return run


def little_memory(folder):
    """An override that gives each of a job's processes 6 GiB, so that a larger allocation fails on any machine."""
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))"
    (folder / "sitecustomize.py").write_text(cap)
    return f"env.vars.PYTHONPATH={folder}"


def fill_disk(file, run):
    """It takes whatever the run frees, until the run gives up."""
    with open(file, "wb", buffering=0) as other:
        while run.folder.control.exists("reserve") and run.folder.state().active:
            try:
                other.write(bytes(4096))
            except OSError:
                time.sleep(0.01)
