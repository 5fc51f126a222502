import pickle

import pytest
import ray.exceptions
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from raykiln.engines.gradient.faults import root_cause
from raykiln.errors import InputError, TrainingError, WorkerLost

DEAD = WorkerHealthCheckFailedError("health check", ray.exceptions.RayActorError())
CUT_OFF = WorkerLost("connection")


@pytest.mark.parametrize(
    ("failures", "expected", "words"),
    [
        ([CUT_OFF], WorkerLost, "connection"),
        ([CUT_OFF, DEAD], WorkerLost, "died"),
        ([CUT_OFF, KeyError("width")], TrainingError, "KeyError"),
        ([RuntimeError("a peer went away"), DEAD], WorkerLost, "died"),
        ([DEAD, InputError.at("data", "wrong")], InputError, "data: wrong"),
        ([WorkerHealthCheckFailedError("", ray.exceptions.OutOfMemoryError(""))], TrainingError, "micro_batch"),
    ],
)
def test_a_loss_is_retried_and_a_fault_of_the_job_is_not(failures, expected, words):
    cause = root_cause(pickle.loads(pickle.dumps(failures)))
    assert type(cause) is expected
    assert words in str(cause)
