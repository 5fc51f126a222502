"""`robot.imitate` on Ray and in the registry, with a scene whose files are staged."""

from pathlib import Path

import mlflow
import pandas
import pytest

import raykiln
from raykiln.api.verification import differences_between, short_version

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600)]

JOB = Path(__file__).parents[2] / "jobs/robot/own-scene.yaml"
TWO_WORKERS = {"resources.workers": 2, "resources.cpus_per_worker": 1, "stage_files": True}


def test_two_workers_of_which_one_is_killed_give_the_data_and_policy_of_one_process(cluster, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", cluster.services["tracking_uri"])
    job = short_version(JOB, {}, "robot").job.values()
    killed, alone = raykiln.verify(job, TWO_WORKERS).broken, raykiln.run(job, local=True)
    assert [each.placement.workers for each in killed.record.attempts] == [2, 2]
    assert max(differences_between(killed, alone).values()) < 1e-6
    shown = (pandas.read_parquet(each.dir / "artifacts/demonstrations.parquet") for each in (killed, alone))
    pandas.testing.assert_frame_equal(*shown, check_exact=True)

    served = mlflow.pyfunc.load_model(raykiln.register(killed, "robot-imitate")["uri"])
    rows = raykiln.load_model(alone).example()
    pandas.testing.assert_frame_equal(served.predict(rows), raykiln.predict(alone, rows))
