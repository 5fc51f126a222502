"""The peer in sweep_overhead.py: Tune, Train, DeepSpeed and MLflow, wired by hand as Ray's guides do it."""

import sys
import tempfile

import ray.train
import ray.tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback


def train(config):
    import deepspeed
    import torch

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or its first trial would compile for a minute.
    model = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256))
    settings = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    tokens = torch.randint(256, (64,))
    loss = torch.nn.functional.cross_entropy(engine(tokens), tokens)
    engine.backward(loss)
    engine.step()
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        ray.train.report({"loss": loss.item()}, ray.train.Checkpoint.from_directory(folder))


def trial(config):
    name, storage = ray.tune.get_context().get_trial_id(), config["storage"]
    run = ray.train.RunConfig(name=name, storage_path=storage, callbacks=[TuneReportCallback()])
    TorchTrainer(
        train, train_loop_config=config, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=run
    ).fit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as storage:
        results = ray.tune.Tuner(
            ray.tune.with_resources(trial, {"memory": 1 << 20}),
            param_space={"lr": ray.tune.loguniform(1e-4, 1e-2), "storage": storage},
            tune_config=ray.tune.TuneConfig(num_samples=int(sys.argv[1]), max_concurrent_trials=1, reuse_actors=True),
            run_config=ray.tune.RunConfig(
                storage_path=storage, callbacks=[MLflowLoggerCallback(sys.argv[2], experiment_name="by hand")]
            ),
        ).fit()
    sys.exit(results.num_errors)
