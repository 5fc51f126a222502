"""Ray Train with its controller in the driver, and with no actor but the workers.

`DataParallelTrainer` starts five more, mostly one after another, and each takes seconds to import Ray Train: the
controller, Ray Data's autoscaling coordinator and dataset manager, a cleaner for the placement group, and the actor
behind `ray.train.report` and `ray.train.collective`. Workers therefore cannot call those two.
"""

import asyncio
from typing import Any
from unittest import mock

import ray
from ray.train import Result
from ray.train.v2._internal import callbacks
from ray.train.v2._internal.callbacks.metrics import ControllerMetricsCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import Worker, WorkerGroup, state, worker_group
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


class InDriverTrainer(DataParallelTrainer):  # type: ignore[misc]
    def _create_default_callbacks(self) -> list[Any]:
        """No cleaner is needed, as Ray frees the placement group of a driver that dies."""
        return [
            callbacks.AcceleratorSetupCallback(self.backend_config, self.scaling_config),
            callbacks.BackendSetupCallback(self.backend_config),
            callbacks.WorkingDirectorySetupCallback(),
            ControllerMetricsCallback(),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Result:
        controller = _Controller(**arguments | {"scaling_policy": _AdmittedWorkers(self.scaling_config)})
        # A worker group starts and ends that actor in the middle of longer methods.
        with mock.patch.object(worker_group, "SynchronizationActor"), mock.patch.object(state, "_shutdown_sync_actor"):
            asyncio.run(controller.run())
        return controller.get_result()


class _AdmittedWorkers(FixedScalingPolicy):  # type: ignore[misc]
    """It asks no autoscaler, as the driver has done so before it was admitted."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _WorkerGroup(WorkerGroup):  # type: ignore[misc]
    def _init_train_context_on_workers(self, workers: list[Worker], _: Any, by_rank: dict[str, list[Any]]) -> None:
        """As Ray's, which would also hand each worker two of the actors."""
        calls = [
            worker.actor.init_train_context.remote(
                train_run_context=self._train_run_context,
                distributed_context=worker.distributed_context,
                storage_context=self._storage_context,
                worker_callbacks=self._worker_callbacks_to_propagate,
                synchronization_actor=None,
                controller_actor=None,
                **{name: values[rank] for name, values in by_rank.items()},
            )
            for rank, worker in enumerate(workers)
        ]
        ray.get(calls)


class _Controller(TrainController):  # type: ignore[misc]
    worker_group_cls = _WorkerGroup
