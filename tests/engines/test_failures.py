import pickle

import pytest
import ray.exceptions
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from raykiln.engines.gradient.trainer import root_cause
from raykiln.errors import InputError, TrainingError, WorkerLost

DEAD = WorkerHealthCheckFailedError("health check", ray.exceptions.RayActorError())
CUT_OFF = WorkerLost("connection")


@pytest.mark.parametrize(
    ("failures", "expected", "words"),
    [
        ([CUT_OFF], WorkerLost, "connection"),
        ([CUT_OFF, DEAD], WorkerLost, "died"),
        ([CUT_OFF, KeyError("width")], TrainingError, "KeyError"),
        ([DEAD, InputError.at("data", "wrong")], InputError, "data: wrong"),
        ([WorkerHealthCheckFailedError("", ray.exceptions.OutOfMemoryError(""))], TrainingError, "micro_batch"),
    ],
)
def test_only_a_loss_with_no_other_fault_is_retried(failures, expected, words):
    cause = root_cause(pickle.loads(pickle.dumps(failures)))
    assert type(cause) is expected
    assert words in str(cause)
