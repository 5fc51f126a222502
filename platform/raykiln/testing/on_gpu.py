"""The check that a kind trains, predicts and evaluates on a GPU as it does on the CPU. It needs no GPU."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from raykiln import api
from raykiln.api.verification import series_of
from raykiln.checks.job import load_document
from raykiln.engines.gradient.settings import GradientJob
from raykiln.plugins.predicting import needs_data
from raykiln.plugins.protocol import FileModel, Model
from raykiln.spec.placement import Node, requested
from raykiln.testing.comparing import data_files, numbers_in, require, same_rows
from raykiln.testing.simulated_gpu.process import SimulatedGpu
from raykiln.testing.subject import NotApplicable, Subject, run_short_version

_CLOSE = 1e-3
"""On a GPU a kind may add up in another order, and training lets the rounding grow."""


class _Trained(NamedTuple):
    folder: str
    used_the_gpu: bool
    took_gradients: bool


def check_gpu(subject: Subject) -> None:
    """On a simulated GPU, each example that asks for one trains, resumes, predicts and evaluates as on the CPU."""
    applies = False
    with contextlib.nullcontext(subject.gpu) if subject.gpu else SimulatedGpu() as gpu:
        for name in subject.examples:
            try:
                applies |= _check_example(subject, name, gpu)
            except AssertionError as error:
                raise AssertionError(f"{name}: on a GPU, {error}") from None
    if not applies:
        raise NotApplicable("No example both asks for a GPU and trains with torch in its worker's process.")


def _check_example(subject: Subject, name: str, gpu: SimulatedGpu) -> bool:
    """Whether it has anything to do with a GPU."""
    on_cpu = subject.runs[name]
    job = load_document(on_cpu.folder.job_document()).job
    if "torch" not in sys.modules or not requested(job, [Node(1, gpus=1)])[0].gpus_per_worker:
        return False
    # In bf16 two devices round too differently to be compared.
    exactly = {"train.precision": "fp32"} if isinstance(job, GradientJob) else {}
    trained = gpu.call(_train, subject.template, {**subject.examples[name], **exactly}, name, job.resumes_exactly())
    if not trained.used_the_gpu:
        advice = "Use sdk.worker_device(), which is not always CUDA's, or have Job.gpu_workers() give 0."
        require(not trained.took_gradients, f"the job takes the GPU and trains on the CPU. {advice}")
        return False

    placement = on_cpu.record.attempts[-1].placement
    if on_cpu.folder.settled().get("train.precision") == "bf16" or (placement and placement.gpus_per_worker):
        on_cpu = subject.run(name, {**exactly, "resources.gpus_per_worker": 0, "resources.gpu_type": None})
    _require_close("the run", _points(api.open_run(trained.folder)), _points(on_cpu))
    if subject.kind.model:
        gpu.call(_use_model, trained.folder, subject.folder / f"on-gpu-{Path(trained.folder).name}")
    return True


def _points(run: api.Run) -> dict[str, float]:
    return {f"{name} at step {step}": value for name, points in series_of(run) for step, value in points}


def _require_close(what: str, on_gpu: Mapping[str, float], on_cpu: Mapping[str, float]) -> None:
    for name in {**on_cpu, **on_gpu}:
        found, expected = on_gpu.get(name), on_cpu.get(name)
        same = repr(found) == repr(expected)
        if not same and found is not None and expected is not None:
            same = math.isclose(found, expected, rel_tol=_CLOSE, abs_tol=_CLOSE / 100)
        require(same, f"{what} gives {found} for {name}, and {expected} on the CPU.")


# The rest runs in the process that has the device.


def _operations() -> int:
    from raykiln.testing.simulated_gpu.kernels import computed

    return computed.total()


def _train(template: Path, overrides: Mapping[str, Any], name: str, with_a_resume: bool) -> _Trained:
    from torch._C._autograd import _get_sequence_nr as autograd_nodes

    # A stage that the CPU's run left in the cache would never meet the GPU.
    os.environ["RAYKILN_CACHE"] = str(template.with_name("gpu-cache"))
    operations, nodes = _operations(), autograd_nodes()
    run = run_short_version(template, overrides, name, "stop" if with_a_resume else None)
    if run.status == "stopped":
        api.resume(run, local=True)
    return _Trained(str(run.dir), _operations() > operations, autograd_nodes() > nodes)


def _use_model(folder: str, output: Path) -> None:
    """Given a run, `predict` and `evaluate` move its model to the GPU. A model that is given stays where it is."""
    run = api.open_run(folder)
    model = api.load_model(run)
    if type(model).use_gpu is Model.use_gpu:
        return
    example, files = model.example(), next(iter(data_files(run).values()), [])
    if isinstance(model, FileModel):
        file = model.inputs_among(files)[0]
        with _computing("predict"):
            found = api.predict(run, file, output / "gpu")["files"][0]
        expected = api.predict(model, file, output / "cpu")["files"][0]
        _require_close("predict", _untimed(found), _untimed(expected))
    else:
        batch = next(model.read(files[0])) if example is None else example
        with _computing("predict"):
            rows = api.predict(run, batch)
        require(same_rows(rows, api.predict(model, batch)), "predict gives other rows than on the CPU.")
    data = (files or example) if needs_data(model) else []
    with _computing("evaluate"):
        scores = api.evaluate(run, data)
    _require_close("evaluate", _untimed(scores), _untimed(api.evaluate(model, data)))


def _untimed(scores: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in numbers_in(scores).items() if not name.endswith("seconds")}


@contextlib.contextmanager
def _computing(what: str) -> Iterator[None]:
    before = _operations()
    yield
    advice = "Have use_gpu() move the model to sdk.current_gpu(), which is not always CUDA's."
    require(_operations() > before, f"{what} computes nothing there. {advice}")
