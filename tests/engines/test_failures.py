import pickle

import pytest
import ray.exceptions
import torch
import torch.distributed as dist
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from raykiln.engines.gradient.faults import judging_faults, root_cause
from raykiln.engines.gradient.settings import GradientJob
from raykiln.errors import HardwareFault, InputError, TrainingError, WorkerLost
from support.torch_runs import run_here

DEAD = WorkerHealthCheckFailedError("health check", ray.exceptions.RayActorError())
CUT_OFF = WorkerLost("connection")
NCCL = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, {} (run with NCCL_DEBUG=INFO for details)"
NCCL_CUDA = (
    NCCL.format("unhandled cuda error") + "\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)
NCCL_SYSTEM = NCCL.format("unhandled system error") + "\nncclSystemError: System call failed. \nLast error:\n"
NCCL_USAGE = NCCL.format("invalid usage") + "\nncclInvalidUsage: Invalid usage.\nLast error:\nDuplicate GPU detected"
FRAMES = "\nException raised from checkForNCCLErrorsInternal at ProcessGroupNCCL.cpp:2363\nframe #0: c10::Error"
ECC = "CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be asynchronously reported"


@pytest.mark.parametrize(
    ("failures", "expected", "words"),
    [
        ([CUT_OFF], WorkerLost, "connection"),
        ([CUT_OFF, DEAD], WorkerLost, "died"),
        ([CUT_OFF, KeyError("width")], TrainingError, "KeyError"),
        ([RuntimeError("a peer went away"), DEAD], WorkerLost, "died"),
        ([CUT_OFF, RuntimeError("a peer went away"), DEAD, HardwareFault("ECC")], HardwareFault, "ECC"),
        ([DEAD, InputError.at("data", "wrong")], InputError, "data: wrong"),
        ([WorkerHealthCheckFailedError("", ray.exceptions.OutOfMemoryError(""))], TrainingError, "micro_batch"),
    ],
)
def test_a_loss_is_retried_and_a_fault_of_the_job_is_not(failures, expected, words):
    cause = root_cause(pickle.loads(pickle.dumps(failures)))
    assert type(cause) is expected
    assert words in str(cause)


@pytest.mark.parametrize(
    ("error", "expected", "words"),
    [
        (torch.AcceleratorError(ECC), HardwareFault, r"a GPU on .+ failed \(uncorrectable ECC error\)"),
        (torch.AcceleratorError("CUDA error: unspecified launch failure"), HardwareFault, "launch failure"),
        (dist.DistBackendError(NCCL_CUDA + "Cuda failure 220 'uncorrectable NVLink error'"), HardwareFault, "NVLink"),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), torch.AcceleratorError, "assert"),
        (torch.AcceleratorError("CUDA error: misaligned address"), torch.AcceleratorError, "misaligned"),
        (dist.DistBackendError(NCCL_CUDA + "Cuda failure 2 'out of memory'"), TrainingError, "ran out of memory"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), TrainingError, "ran out of memory"),
        (dist.DistBackendError(NCCL_SYSTEM + "Connection refused" + FRAMES), WorkerLost, r"\(Connection refused\)$"),
        (dist.DistBackendError(NCCL_SYSTEM + FRAMES), WorkerLost, r"\(ncclSystemError: System call failed.\)$"),
        (dist.DistBackendError(NCCL_USAGE), dist.DistBackendError, "Duplicate GPU"),
        (dist.DistBackendError("Watchdog caught collective operation timeout: WorkNCCL"), WorkerLost, "hung"),
        (
            RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed\nMore"),
            WorkerLost,
            r"\(Connection closed\)",
        ),
    ],
)
def test_a_workers_error_is_judged_by_its_cause(error, expected, words):
    with pytest.raises(expected, match=words) as raised, judging_faults(GradientJob(kind="any")):
        raise error
    assert type(raised.value) is expected


def test_a_run_goes_on_after_a_hardware_fault_that_shows_in_the_users_code(tmp_path):
    (tmp_path / "mine.py").write_text(f"""
import pathlib, torch, raykiln

def loss(output, target):
    if torch.distributed.is_initialized() and not (mark := pathlib.Path({str(tmp_path / "broke")!r})).exists():
        mark.touch()
        raise torch.AcceleratorError({ECC!r})
    return torch.nn.functional.mse_loss(output, target)

def build():
    rows = torch.utils.data.TensorDataset(torch.rand(8, 2), torch.rand(8, 1))
    return raykiln.TorchTask(model=torch.nn.Linear(2, 1), train=rows, val=rows, loss=loss)
""")
    run = run_here({"kind": "torch", "task": f"{tmp_path}/mine.py:build", "train": {"steps": 2, "batch": 4}})
    first, _ = run.record.attempts
    assert run.status == "succeeded" and "uncorrectable ECC error" in first.outcome
