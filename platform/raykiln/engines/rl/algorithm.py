"""Build an RLlib Algorithm on an attempt's workers."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import ray.tune.trainable.trainable
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID

from raykiln.errors import Diverged
from raykiln.spec.placement import Placement


@contextlib.contextmanager
def built(config: AlgorithmConfig, placement: Placement) -> Iterator[Any]:
    """The learner is in this process. So is the env runner, where there is only one."""
    torch.set_num_threads(placement.cpus_per_worker)
    config.learners(num_learners=0, num_gpus_per_learner=placement.gpus_per_worker)
    runners = placement.workers if placement.workers > 1 else 0
    config.env_runners(num_env_runners=runners, num_cpus_per_env_runner=0, sample_timeout_s=None)
    # The driver owns recovery. A runner that RLlib restarted would go on with other random numbers.
    config.fault_tolerance(
        restart_failed_env_runners=False, ignore_env_runner_failures=False, max_num_env_runner_restarts=0
    )
    config.reporting(min_time_s_per_iteration=None, min_sample_timesteps_per_iteration=0)
    config.debugging(log_sys_usage=False)
    with tempfile.TemporaryDirectory(prefix="raykiln-rllib-") as scratch:
        # Outside Tune, every Algorithm leaves an empty folder in ~/ray_results, and no setting moves it.
        ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH = scratch
        algorithm = config.build_algo()
        try:
            yield algorithm
        finally:
            algorithm.stop()


def learner_of(algorithm: Any) -> Any:
    return next(iter(algorithm.learner_group.foreach_learner(lambda learner: learner))).get()


def module_of(learner: Any) -> Any:
    return learner.module[DEFAULT_MODULE_ID].unwrapped()


class FiniteLosses:
    """Mixed into a Learner. RLlib would zero the gradient of a loss that is not finite, and go on in silence."""

    def compute_gradients(self, loss_per_module: dict[str, torch.Tensor], **options: Any) -> Any:
        if not all(loss.isfinite().all() for loss in loss_per_module.values()):
            raise Diverged("Training diverged: the loss is not finite. Lower the learner's lr, or scale the rewards.")
        return super().compute_gradients(loss_per_module, **options)  # type: ignore[misc]
