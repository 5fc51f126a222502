"""The kinds for fields and images, on Ray and in the registry."""

import pkgutil
from pathlib import Path

import mlflow
import numpy as np
import pandas
import pytest

import raykiln
from raykiln.api.verification import differences_between, short_version
from raykiln.plugins.interface import find_kind

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600)]

TWO_WORKERS = {"resources.workers": 2, "resources.cpus_per_worker": 1}
CASES = {"pde.multipdenet": {"train.zero": 2}, "image.field": {"train.zero": 1}, "image.steerable": {"train.zero": 3}}


@pytest.mark.parametrize("name", CASES)
def test_two_workers_of_which_one_is_killed_give_the_losses_of_one_process(cluster, tmp_path, monkeypatch, name):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", cluster.services["tracking_uri"])
    kind = find_kind(name)[0]
    (template := tmp_path / "job.yaml").write_text(kind.template)
    example, *_ = pkgutil.resolve_name(kind.examples)(tmp_path).values()
    changes = {"train.steps": 6} | ({"baselines": []} if "baselines" in example else {})
    job = short_version(template, example | changes, name).job.values()
    killed, alone = raykiln.verify(job, TWO_WORKERS | CASES[name]).broken, raykiln.run(job, local=True)
    assert [each.placement.workers for each in killed.record.attempts] == [2, 2]
    assert 0 < killed.record.attempts[1].from_step < 6
    differences = differences_between(killed, alone)
    assert "train/loss" in differences and max(differences.values()) < 1e-3

    served = mlflow.pyfunc.load_model(raykiln.register(killed, name.replace(".", "-"))["uri"])
    file = Path(np.ravel(job["data"]["test"])[0])
    if name == "image.steerable":
        pandas.testing.assert_frame_equal(served.predict(np.load(file)["images"]), raykiln.predict(killed, file))
    else:
        [answer] = served.predict(pandas.DataFrame({"file": [file.name], "content": [file.read_bytes()]})).itertuples()
        raykiln.predict(killed, file, output := tmp_path / "out" / answer.file)
        assert answer.content == output.read_bytes()
