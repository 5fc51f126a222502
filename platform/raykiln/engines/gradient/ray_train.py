"""Run one attempt's workers with Ray Train. This is the driver's side, and imports no torch."""

import logging
import tempfile

from ray.train import ControllerError, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

from raykiln.engines.gradient.faults import root_cause
from raykiln.engines.gradient.rendezvous import RendezvousConfig
from raykiln.engines.gradient.settings import GradientJob
from raykiln.engines.gradient.train_controller import InDriverTrainer
from raykiln.errors import InputError, WorkerLost, WorkersNotPlaced
from raykiln.quick_imports import FIRST_IMPORT_VARIABLE, collector_paused
from raykiln.runs.attempt import Attempt
from raykiln.runs.logs import log_to_stderr

logger = logging.getLogger(__name__)

_WORKERS_VARIABLES = {FIRST_IMPORT_VARIABLE: "raykiln.engines.gradient.libraries:import_ray_train"}


def run_workers(task_path: str, attempt: Attempt[GradientJob]) -> None:
    def work() -> None:  # An inner function travels by value, so the workers import neither this nor the controller.
        with collector_paused():
            from raykiln.engines.gradient.worker import work_on_ray

        log_to_stderr()
        try:
            work_on_ray(task_path, attempt)
        except InputError as error:  # Ray Train logs the traceback, and the message has all that concerns the user.
            raise InputError(*error.problems) from None

    placement = attempt.placement
    resources = {"CPU": placement.cpus_per_worker, "GPU": placement.gpus_per_worker}
    with tempfile.TemporaryDirectory(prefix="raykiln-train-", ignore_cleanup_errors=True) as scratch:
        trainer = InDriverTrainer(
            work,
            backend_config=RendezvousConfig(),
            scaling_config=ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.gpus_per_worker > 0,
                resources_per_worker={name: count for name, count in resources.items() if count},
                accelerator_type=placement.gpu_type,
            ),
            # The driver owns recovery and the run folder holds the checkpoints, so Train gets neither.
            run_config=RunConfig(
                name=f"{attempt.folder.store.name}-{attempt.number}",
                storage_path=scratch,
                worker_runtime_env={"env_vars": _WORKERS_VARIABLES},
                failure_config=FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0),
            ),
        )
        try:
            trainer.fit()
        except WorkerGroupError as error:
            if not isinstance(
                cause := root_cause(error.worker_failures.values(), attempt.job.MEMORY_ADVICE), InputError
            ):
                logger.error("%s", error)
            raise cause from None
        except ControllerError as error:
            if isinstance(error.controller_failure, WorkerGroupStartupTimeoutError):
                raise WorkersNotPlaced from error
            raise WorkerLost("the workers did not start") from error
        except TrainingFailedError as error:
            raise WorkerLost("a node was taken away", died=True) from error
