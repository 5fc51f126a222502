"""What `map` costs for each item beyond the work, and the memory that it takes in the process that leads it.

python benchmarks/map_overhead.py, on an idle machine with two cores. Each count runs as a job of its own, in one
process and on two workers. An item does no work, and returns 1,000 bytes. The time includes the workers' start.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import raykiln
from raykiln import sdk

COUNTS = (1_000, 10_000)
MOST_MILLISECONDS = 20
RESIDENT_NOISE_MIB = 2
"""An allocator takes memory from the system in blocks, so a smaller difference says nothing."""


class MapJob(sdk.Job):
    items: sdk.Count


def run(attempt: sdk.Attempt[MapJob]) -> dict[str, Any]:
    return lead(attempt) | {"driver_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


@sdk.on_workers
def lead(attempt: sdk.Attempt[MapJob], journal: sdk.Journal) -> dict[str, Any]:
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew, without that of the imports.
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    results = sdk.map(lambda index: b"%1000d" % index, range(attempt.job.items))
    seconds, peak = time.perf_counter() - started, _peak_bytes()
    assert [int(each) for each in results] == list(range(attempt.job.items))
    own = sum(map(sys.getsizeof, [results, *results]))
    return {
        "ms_an_item": 1000 * seconds / len(results),
        "results_mib": own / 2**20,
        "rise_mib": (peak - before) / 2**20,
    }


def _peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


KIND = sdk.Kind(name="map", summary="Map over nothing.", job=MapJob, template="", run="map_overhead:run")


def measure(folder: str, items: int, local: bool) -> dict[str, Any]:
    """Through the command line, so that a local run has a fresh process too."""
    (job := Path(folder, "job.yaml")).write_text(f"kind: map\nitems: {items}\nresources: {{workers: {2 - local}}}\n")
    name, path = f"map-{time.time_ns()}", os.pathsep.join([folder, str(Path(__file__).parent)])
    words = [sys.executable, "-m", "raykiln", "run", str(job), "--id", name, *["--local"] * local]
    subprocess.run(words, env=os.environ | {"PYTHONPATH": path}, check=True, capture_output=True)
    return raykiln.open_run(name).result


def main() -> None:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        (info := Path(folder, "map_overhead-1.dist-info")).mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: map-overhead\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[raykiln.kinds]\nmap = map_overhead:KIND\n")
        raykiln.up(cpus=2)
        try:
            for place, local in (("one process", True), ("two workers", False)):
                few, many = results = [measure(folder, count, local) for count in COUNTS]
                for count, each in zip(COUNTS, results, strict=True):
                    memory = (
                        f"the lead grows by {each['rise_mib']:.1f} MiB for {each['results_mib']:.1f} MiB of results"
                    )
                    driver = "" if local else f"; the driver peaks at {each['driver_mib']:.0f} MiB"
                    print(
                        f"{place}, {count:,} items: {each['ms_an_item']:.2f} ms an item; {memory}{driver}", flush=True
                    )
                extra = many["rise_mib"] - few["rise_mib"] - (many["results_mib"] - few["results_mib"])
                print(f"{place}: ten times the items take {extra:+.1f} MiB beyond their results")
                met &= extra < RESIDENT_NOISE_MIB and max(few["ms_an_item"], many["ms_an_item"]) < MOST_MILLISECONDS
        finally:
            raykiln.down()
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
