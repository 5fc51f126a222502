"""`mesh.transolver` through the command line and MLflow."""

import numpy as np
import pytest
import pyvista

from support.meshes import write_mixed_set

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def job(cluster):
    return cluster.job("surrogate", **write_mixed_set(cluster.cwd / "meshes"))


@pytest.fixture(scope="module")
def trained(here, job):
    return here.json("sync", here.json("run", job, "--local")["id"])


@pytest.mark.faults
def test_two_shards_on_ray_give_the_losses_of_one_process_with_an_empty_shard(cluster, here, job, trained):
    sharded = cluster.json("run", job, "resources.workers=2", "train.shards=2", "train.tile=20")
    one, two = (dict(here.json("metrics", run["id"])["train/loss"]) for run in (trained, sharded))
    assert len(one) == 12
    assert two == pytest.approx(one, abs=1e-4)
    assert sharded["result"]["val_rel_l2"] == pytest.approx(trained["result"]["val_rel_l2"], abs=1e-4)
    assert sharded["result"]["points_per_second"] > 0 < sharded["result"]["peak_memory_mib"]
    assert "Reading 9 cases in Ray tasks" in here("logs", sharded["id"]).stdout


def test_mlflow_gets_the_scores_and_the_pictures(trained, mlflow_client, tmp_path):
    run_id = trained["mlflow"]["run_id"]
    metrics = mlflow_client.get_run(run_id).data.metrics
    assert {"val/rel_l2/cp", "val/rel_l2/wall_heat", "val/drag_error", "val/drag_r2", "val/lift_spearman"} <= set(
        metrics
    )
    with open(mlflow_client.download_artifacts(run_id, "pictures/cp/step-0000012.png", str(tmp_path)), "rb") as file:
        assert file.read(4) == b"\x89PNG"


def test_predict_writes_fields_and_prints_forces(cluster, here, trained):
    output = here("mesh", "predict", trained["id"], "meshes/val/0.vtu", "-o", "out.vtu").stdout
    assert {"drag", "lift"} <= {line.split()[0] for line in output.splitlines()}
    assert {"cp", "cp_error"} <= set(pyvista.read(cluster.cwd / "out.vtu").point_data)
    mesh = pyvista.read(cluster.cwd / "out.vtu")
    arrays = {"points": mesh.points, "normals": mesh["normals"], "angle": mesh.field_data["angle"][None]}
    served = here.register(trained["id"], "flow").predict(
        {name: np.array(each, float) for name, each in arrays.items()}
    )
    assert np.ravel(served["cp"]) == pytest.approx(mesh["cp"], abs=1e-4)
    scores = here.json("mesh", "eval", trained["id"], *(cluster.cwd / "meshes/val").iterdir())
    assert scores["rel_l2"] == pytest.approx(trained["result"]["val_rel_l2"], abs=1e-4)
    assert "is the input" in here("mesh", "predict", trained["id"], "out.vtu", "-o", "out.vtu", code=2).stderr
    again = ("mesh", "predict", trained["id"], "meshes/val/0.vtu", "-o", "out.vtu")
    assert "--overwrite" in here(*again, code=2).stderr
    assert "whose kind starts with llm" in here("llm", "generate", trained["id"], code=2).stderr


@pytest.mark.faults
def test_a_mistake_that_a_ray_task_finds_exits_2_and_names_the_file(cluster, job):
    error = cluster("run", job, "data.targets=pressure", code=2).stderr
    assert "has no field 'pressure'. It has point fields" in error
    assert str(cluster.cwd / "meshes/train") in error
