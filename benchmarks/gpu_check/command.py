"""Check Raykiln on one GPU against the CPU, and time it beside its peers, in under 8 minutes."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import bundle, plan
from gpu_check.processes import Part, Stage, Supervisor
from gpu_check.report import Report

_MACHINE = Stage({"machine": [Part("machine", "gpu_check.machine:describe", 60)]}, 75)


def main() -> int:
    started, options = time.monotonic(), _options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    stages = plan.stages(plan.Setup("cpu" if options.cpu else "cuda", options.backend), options.only)
    if not any(parts for stage in stages[1:] for parts in stage.lanes.values()):
        return _refuse(f"No part has {options.only!r} in its name. Try ZeRO, compiled, mesh or speed.")
    try:
        report = Report(options.out, not options.cpu, options.peak_tflops)
    except OSError as error:
        return _refuse(f"{options.out} cannot be written ({error.strerror}). Give another --out.")

    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as home:
        supervisor = Supervisor(_variables(home), report.add, started)
        supervisor.run([_MACHINE], at_once=1)
        machine = report.parts["machine"].get("figures", {})
        if not {"deepspeed", "transformers"} <= machine.keys():
            needs = "torch, and Raykiln or a bundle made by `make gpu-bundle FOR_PYTHON={}.{}`".format(
                *sys.version_info
            )
            return _refuse(f"{sys.executable} cannot run the check. It needs {needs}.")
        if not (machine["gpu"] or options.cpu):
            advice = "To run the same code at toy size on the CPU, add --cpu: make gpu-check ARGS=--cpu"
            return _refuse(f"torch {machine['torch']} finds no GPU on this machine, so nothing was checked. {advice}")
        supervisor.run(stages, at_once=machine["cores"])
    report.finish()
    return 1 if report.failed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="Run the same code on the CPU, at toy size.")
    parser.add_argument("--only", default="", metavar="TEXT", help="Run the parts whose names have this text.")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="Where the JSON goes.")
    parser.add_argument("--peak-tflops", type=_positive, help="The card's dense bf16 peak, for MFU.")
    parser.add_argument("--backend", help="For torch.compile, in place of Inductor. aot_eager generates no code.")
    return parser.parse_args()


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _variables(home: str) -> dict[str, str]:
    """A checkout's own code comes before the bundle's copy, so that an old bundle cannot hide a change."""
    paths = [*(bundle.ROOT / name for name in ("platform", "benchmarks", "tests")), bundle.libraries()]
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAYKILN_")}
    search = os.pathsep.join(str(each) for each in (*paths, kept.get("PYTHONPATH")) if each)
    return kept | {"PYTHONPATH": search, "RAYKILN_HOME": home, "HF_HUB_OFFLINE": "1"}


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2
