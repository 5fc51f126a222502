import contextlib
import shutil
from unittest import mock

import pytest
from mlflow import MlflowClient

import raykiln
from raykiln.errors import InputError, ServiceError
from raykiln.runs.lookup import default_storage
from raykiln.runs.record import NOWHERE
from raykiln.services.embedded import Embedded
from raykiln.tracking.server import NoAnswer
from support.cleanup import ended_run, listed, sweep
from support.tracked_runs import tracked_at

pytestmark = pytest.mark.faults


def synced(uri, run):
    """The ids of its page, and of its children's."""
    family = [tracked_at(each, uri) for each in (run, *run.children())]
    raykiln.open_run(run.store.root).sync()
    return [each.mirror_state().run_id for each in family]


def stages(uri, pages):
    return [MlflowClient(uri).get_run(page).info.lifecycle_stage for page in pages]


@pytest.mark.parametrize("lost", [None, "mlflow.json", "run.json"])
def test_a_sweep_stays_while_a_trial_is_registered_and_then_all_its_pages_are_deleted(uri, lost, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    pages, client = synced(uri, sweep(storage := default_storage())), MlflowClient(uri, uri)
    client.create_registered_model(name := tmp_path.name)
    client.create_model_version(name, f"runs:/{pages[1]}/model", pages[1])
    if lost:
        storage.remove(f"sweep-1/{lost}")
    with pytest.raises(InputError, match=f"sweep-1 is registered as models:/{name}/1"):
        raykiln.remove_runs("sweep")
    assert stages(uri, pages) == ["active"] * 3 and len(listed(storage)) == 3
    client.delete_model_version(name, "1")
    client.delete_run(pages[2])
    raykiln.remove_runs("sweep")
    assert stages(uri, pages) == ["deleted"] * 3 and not storage.names_from("")


@pytest.mark.parametrize("place", ["home/runs/copy", "elsewhere/run"])
def test_a_copy_leaves_the_originals_page_and_a_moved_run_does_not(uri, tmp_path, place):
    pages = synced(uri, run := ended_run(default_storage(), "run"))
    raykiln.remove_runs(shutil.copytree(run.store.root, tmp_path / place))
    assert stages(uri, pages) == ["active"]
    raykiln.remove_runs(run.store.root.rename(tmp_path / place))
    assert stages(uri, pages) == ["deleted"]


def test_a_run_stays_while_its_mlflow_does_not_answer():
    tracked_at(ended_run(default_storage(), "run"), "http://127.0.0.1:1")
    with pytest.raises(ServiceError, match=r"does not answer.*--without-mlflow"):
        raykiln.remove_runs("run")
    assert raykiln.remove_runs("run", without_mlflow=True).removed


def test_a_page_that_could_not_be_marked_is_marked_by_the_next_gc(uri):
    pages, warnings = synced(uri, ended_run(storage := default_storage(), "run")), []
    with mock.patch("raykiln.tracking.pages.mark_deleted", side_effect=NoAnswer("the server does not answer")):
        raykiln.remove_runs("run", notify=warnings.append)
    assert "not from MLflow" in warnings[0] and not listed(storage) and stages(uri, pages) == ["active"]
    raykiln.gc(delete=True)
    assert stages(uri, pages) == ["deleted"] and not storage.names_from("")


def test_the_embedded_mlflow_is_started_for_it_and_ended_again(cli):
    run = ended_run(default_storage(), "run", submission=NOWHERE.model_copy(update={"local": True}))
    cli("sync", "run")
    page = run.mirror_state().run_id
    assert not Embedded().running("mlflow")
    assert cli.json("rm", "run", "--yes")["runs"][0]["mlflow_run_id"] == page
    assert not Embedded().running("mlflow")
    assert stages(f"sqlite:///{cli.home}/mlflow/mlflow.db", [page]) == ["deleted"]


def test_another_owners_embedded_mlflow_cannot_be_asked():
    run = ended_run(default_storage(), "run", user="somebody-else")
    tracked_at(run, "http://127.0.0.1:1", embedded_mlflow=True)
    with pytest.raises(InputError, match="embedded MLflow of somebody-else"):
        raykiln.remove_runs("run", any_owner=True)


@pytest.mark.parametrize("marked", [True, False])
def test_a_new_run_of_a_removed_ones_id_gets_its_own_page_and_the_old_one_is_deleted(uri, marked):
    pages = synced(uri, ended_run(storage := default_storage(), "again"))
    down = mock.patch("raykiln.tracking.pages.mark_deleted", side_effect=NoAnswer("the server does not answer"))
    with contextlib.nullcontext() if marked else down:
        raykiln.remove_runs("again")
    pages += synced(uri, ended_run(storage, "again", created_at=2000.0))
    raykiln.gc(delete=True)
    assert stages(uri, pages) == ["deleted", "active"] and storage.names_from("") == ["again"]
    raykiln.remove_runs("again")
