"""The kinds that build on a language model, on Ray and in the registry."""

import pkgutil

import mlflow
import pandas
import pytest

import raykiln
from raykiln.api.verification import differences_between, short_version
from raykiln.plugins.interface import find_kind
from support.tuning import loss_of, pairs, tiny_base, tuning_job

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600)]

TWO_WORKERS = {"resources.workers": 2, "resources.cpus_per_worker": 1}


@pytest.mark.parametrize("name", ["llm.plugin", "llm.kv-compress", "llm.long-context"])
def test_two_workers_give_the_result_of_one_process(tmp_path, name):
    kind = find_kind(name)[0]
    (template := tmp_path / "job.yaml").write_text(kind.template)
    example = next(iter(pkgutil.resolve_name(kind.examples)(tmp_path).values()))
    job = short_version(template, example, name).job.values()
    on_ray, alone = raykiln.run(job, TWO_WORKERS), raykiln.run(job, local=True)
    assert on_ray.record.attempts[0].placement.workers == 2
    assert max(differences_between(on_ray, alone).values()) < 1e-5
    for baseline, scores in alone.result["baselines"].items():
        untimed = {metric: value for metric, value in scores.items() if not metric.endswith("seconds")}
        assert {metric: on_ray.result["baselines"][baseline][metric] for metric in untimed} == pytest.approx(untimed)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("qwen3", {"train.zero": 3}), ("mixtral", {"lora": None, "train.zero": 2}), ("gemma2", {"train.zero": 1})],
)
def test_a_killed_worker_changes_nothing_and_transformers_reproduces_the_loss(tmp_path, model_type, changes):
    job = tuning_job(tmp_path, tiny_base(tmp_path, model_type))
    found = raykiln.verify(job, TWO_WORKERS | changes | {"train.steps": 6})
    assert max(found.differences.values()) < 1e-6
    assert found.broken.record.attempts[-1].from_step > 0
    alone = raykiln.run(job, changes | {"train.steps": 6, "optimizer.warmup_steps": "auto"}, local=True)
    loss = loss_of(raykiln.export(found.broken, tmp_path / "export"), pairs(3, 1))
    assert [found.broken.result["val_loss"], alone.result["val_loss"]] == pytest.approx([loss, loss], abs=1e-4)


def test_a_registered_adapter_is_a_folder_for_transformers_and_a_base(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", cluster.services["tracking_uri"])
    run = raykiln.run(job := tuning_job(tmp_path, tiny_base(tmp_path, "phi3")), local=True)
    uri, rows = raykiln.register(run, "tuned", aliases="best")["uri"], pandas.DataFrame(pairs(3, 1))
    folder = mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path / "downloaded"))
    assert loss_of(f"{folder}/artifacts/run/artifacts/model", pairs(3, 1)) == pytest.approx(run.result["val_loss"])
    served = mlflow.pyfunc.load_model(uri).predict(rows[["prompt"]], params={"max_tokens": 4})
    assert served["prediction"].tolist() == raykiln.predict(run, rows, max_tokens=4)["prediction"].tolist()
    again = raykiln.run(job, {"model.init_from": uri}, local=True)
    assert again.result["baselines"]["base"]["val_loss"] == pytest.approx(run.result["val_loss"])
