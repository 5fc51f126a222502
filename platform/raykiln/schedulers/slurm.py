"""A batch script that starts a Ray cluster in its allocation, and runs the job to its end over any number of those."""

import re
import shlex
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from raykiln.runs.job_file import job_text
from raykiln.schedulers.nodes import HEAD_GIB, Nodes, plain_name
from raykiln.spec.job import Job


def batch_script(
    job: Job, nodes: Nodes, run_id: str | None, variables: Mapping[str, str], shells_own: Collection[str]
) -> str:
    """The shell that calls sbatch overrules the `shells_own` of `variables`, as it may add a password to them."""
    name = plain_name(job.name)
    exports = [
        f"[[ -n ${{{key}:-}} ]] || export {key}={shlex.quote(value)}"
        if key in shells_own
        else f"export {key}={shlex.quote(value)}"
        for key, value in variables.items()
    ]
    parts = {
        "NAME": name,
        "NODES": str(nodes.count),
        "CPUS": str(nodes.cpus),
        # Slurm gives every node the same, and the first is the head too.
        "MEMORY": str(nodes.memory_gib + HEAD_GIB),
        "GPUS": str(nodes.gpus),
        "GPU_LINE": f"#SBATCH --gpus-per-node={nodes.gpus}\n" * bool(nodes.gpus),
        "ID": run_id or f"{name}-$SLURM_JOB_ID",
        "PYTHON": shlex.quote(sys.executable),
        "EXPORTS": "\n".join(exports),
        "JOB": shlex.quote(job_text(job)),
    }
    template = Path(__file__).with_name("slurm.sh").read_text(encoding="utf-8")
    return re.sub(r"@([A-Z_]+)@", lambda found: parts[found[1]], template)
