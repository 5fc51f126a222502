import itertools
import json
import shutil
from unittest import mock

import pytest

import raykiln
from raykiln import InputError
from raykiln.kinds.llm.base import Base
from raykiln.kinds.llm.hf.screening import Allowed
from raykiln.runs.needs import note_storage
from raykiln.runs.record import InputModel
from raykiln.runs.removal import Removing, holding
from raykiln.runs.trained import model_folder
from raykiln.storage.cache import cached
from raykiln.storage.store import Store
from support.cleanup import contents, ended_run, killed_at, listed, live_run, naming, sweep
from support.released import copy_released


def refused(*runs, match, storage, **options):
    before = contents(storage)
    with pytest.raises(InputError, match=match):
        raykiln.remove_runs(*runs, storage=str(storage), **options)
    assert contents(storage) == before


def test_a_sweep_goes_with_its_trials_and_their_children_and_nothing_else(anywhere):
    sweep(anywhere)
    ended_run(anywhere, "baseline", parent="sweep-2").beside("sweep-2").add_child("baseline")
    ended_run(anywhere, "sweep-10")
    others = {name: data for name, data in contents(anywhere).items() if name.startswith("sweep-10/")}
    size = sum(size for name, size in anywhere.files().items() if not name.startswith("sweep-10/"))
    removal = raykiln.remove_runs("sweep-1", "sweep", f"{anywhere}/sweep", storage=str(anywhere))
    assert [run.id for run in removal.runs] == ["sweep", "sweep-1", "sweep-2", "baseline"]
    assert removal.bytes == size and contents(anywhere) == others and anywhere.names_from("") == ["sweep-10"]


def test_the_command_shows_the_runs_and_removes_them_only_when_told_to(cli, storage):
    cli = cli.in_process()
    sweep(storage)
    result = cli("rm", "sweep", code=2)
    assert "sweep-2" in result.stdout and "add --yes" in result.stderr
    with mock.patch("sys.stdin.isatty", return_value=True), mock.patch("typer.confirm", return_value=False) as ask:
        assert "Nothing was removed" in cli("rm", "sweep", code=1).stderr
    assert "3 runs" in ask.call_args.args[0] and len(listed(storage)) == 3
    answer = cli.json("rm", "sweep", "--yes")
    assert answer["removed"] and len(answer["runs"]) == 3 and not listed(storage)


def test_one_live_run_or_trial_refuses_the_whole_command(storage):
    ended_run(storage, "other")
    sweep(storage).add_child("going")
    live_run(storage, "going", parent="sweep")
    refused("other", "sweep", match="Run going is running. Stop it first", storage=storage)


@pytest.mark.parametrize("status", ["running", "stopped", "failed"])
@pytest.mark.parametrize(
    "settings",
    [
        lambda run: {"model": {"init_from": run}},
        lambda run: {"after": ["/elsewhere", f"{run}/"]},
        lambda run: {"command": f"python a.py --weights={run}/artifacts/outputs/a.pt"},
        lambda run: {"tune": {"space": {"base": "grid(other, base)"}}},
    ],
)
def test_a_run_that_an_unfinished_job_names_stays(storage, status, settings):
    base = ended_run(storage, "base")
    job = live_run(storage, "job", sweep=True) if status == "running" else ended_run(storage, "job", status, sweep=True)
    naming(job, **settings(str(base.store)))
    refused("base", match=f"by run job, which is {status}", storage=storage)


def test_it_goes_once_that_job_has_finished_or_goes_too(storage):
    for name, status in {"a": "succeeded", "b": "failed"}.items():
        naming(ended_run(storage, f"{name}-job", status), after=[str(ended_run(storage, name).store)])
    naming(ended_run(storage, "near", "failed"), after=[f"{storage}/a-job"], tags={"like": f"{storage}/a"})
    raykiln.remove_runs("a", "b", "b-job")
    assert set(listed(storage)) == {"a-job", "near"}


def test_a_job_of_another_storage_is_seen_also_through_a_link(storage, anywhere, tmp_path):
    ended_run(storage, "base")
    (tmp_path / "link").symlink_to(storage.root)
    naming(ended_run(anywhere, "job", "stopped"), after=[str(tmp_path / "link/base")])
    note_storage(anywhere)
    refused("base", match="by run job", storage=storage)


def test_the_base_of_a_finished_model_goes_only_while_the_cache_has_it(storage, tmp_path):
    base, cache = ended_run(storage, "base"), Store(tmp_path / "models")
    tuned = ended_run(storage, "tuned", inputs=[InputModel(key="base", model=str(base.store), location="/staged")])
    Base(str(base.store), "abc", cache / "abc", Allowed()).write(model_folder(tuned))
    refused("base", match="only copy of the base", storage=storage)
    cached(cache, "abc", lambda store: store.write("weights", b"1"))
    assert raykiln.remove_runs("base").removed


def test_a_trial_goes_alone_unless_it_is_the_best_or_its_sweep_is_unfinished(storage):
    sweep(storage), sweep(storage, "halted", "stopped")
    refused("sweep-1", match="best trial of sweep sweep", storage=storage)
    refused("halted-2", match="child of run halted, which is stopped", storage=storage)
    raykiln.remove_runs("sweep-2")
    assert raykiln.open_run("sweep").with_model().id == "sweep-1" and "sweep-2" not in listed(storage)


def test_links_in_a_run_are_not_followed(storage, tmp_path):
    (outside := Store(tmp_path / "outside")).write("deep/data", b"mine")
    run = ended_run(storage, "run")
    run.store.path("checkpoints").symlink_to(outside.root)
    run.logs.path("file").symlink_to(outside.path("deep/data"))
    raykiln.remove_runs("run")
    assert contents(outside) == {"deep/data": b"mine"} and not storage.names_from("")


def test_a_link_to_a_run_is_refused_also_as_a_trial(storage, tmp_path):
    sweep(storage)
    storage.path("sweep-2").rename(tmp_path / "sweep-2")
    storage.path("sweep-2").symlink_to(tmp_path / "sweep-2")
    for name in ("sweep-2", "sweep", f"{storage}/sweep/../sweep-2"):
        with pytest.raises(InputError, match="is a link to"):
            raykiln.remove_runs(name)
    assert len(listed(storage)) == 3


def test_neither_a_records_id_nor_a_list_of_children_leads_to_another_folder(storage):
    other, run = ended_run(storage, "other"), ended_run(storage, "run")
    before = contents(other.store)
    run.write_record(run.record().but(id="../runs/other"))
    run.add_child("other"), run.add_child("run")
    raykiln.remove_runs(f"{storage}/run/logs/..")
    assert storage.names_from("") == ["other"] and contents(other.store) == before


def test_a_folder_that_only_has_a_run_json_is_no_run(tmp_path):
    (project := Store(tmp_path / "project")).write_json("run.json", {"tool": "another"})
    refused(project.root, match="not a folder that Raykiln made", storage=project)


def test_a_copy_of_a_sweep_leaves_the_originals_trials_even_damaged_ones(storage):
    shutil.copytree(sweep(storage).store.root, storage.path("copy"))
    storage.write("sweep-2/run.json", b"{")
    raykiln.remove_runs("copy")
    assert storage.names() == ["sweep", "sweep-1", "sweep-2"]
    raykiln.remove_runs("sweep")
    assert not storage.names()


@pytest.mark.parametrize(
    "damage", [lambda store: store.write("run.json", b"{"), lambda store: store.remove("run.json")]
)
def test_a_damaged_run_goes_with_its_trials_unless_it_is_live(storage, damage):
    damage(sweep(storage).store), damage(live_run(storage, "going").store)
    refused("going", match="Stop it first", storage=storage)
    raykiln.remove_runs(*[run for run in raykiln.list_runs() if run.id == "sweep"])
    assert storage.names() == ["going"]


def test_a_run_of_a_newer_format_stays(storage):
    ended_run(storage, "run", format=99)
    refused("run", match="Upgrade Raykiln", storage=storage)


def test_another_owners_run_needs_the_option(storage):
    ended_run(storage, "run", user="somebody-else")
    refused("run", match="belongs to somebody-else", storage=storage)
    assert raykiln.remove_runs("run", any_owner=True).removed


def test_the_runs_of_a_release_can_be_removed(tmp_path):
    runs = Store(copy_released(tmp_path / "released") / "runs")
    raykiln.remove_runs(*runs.names(), storage=runs.root, any_owner=True, without_mlflow=True)
    assert not runs.names_from("")


def test_what_changes_while_the_question_waits_is_seen(storage):
    run = ended_run(storage, "run", "stopped")
    with pytest.raises(InputError, match="by run job"):
        raykiln.remove_runs("run", confirm=lambda _: naming(live_run(storage, "job"), after=[str(run.store)]))
    storage.remove("job")
    with pytest.raises(InputError, match="in use"):
        raykiln.remove_runs("run", confirm=lambda _: run.claim_after(run.leases.newest(), run.record()))
    assert "run" in listed(storage)


def test_a_resume_that_has_read_the_run_neither_takes_it_meanwhile_nor_brings_it_back(anywhere):
    run = ended_run(anywhere, "run", "stopped")
    seen = run.leases.newest(), run.record()
    with holding(run):
        assert run.claim_after(*seen) is None
    assert run.leases.newest() == seen[0]
    raykiln.remove_runs("run", storage=str(anywhere))
    with pytest.raises(InputError, match="has just been removed"):
        run.claim_after(*seen)
    assert not anywhere.files()


def test_a_kill_at_any_step_leaves_each_run_whole_or_gone_and_the_next_command_finishes(anywhere):
    sweep(original := anywhere / "original")
    outcomes = set()
    for step in itertools.count():
        (storage := anywhere / str(step)).copy_from(original)
        if not killed_at(step, lambda: raykiln.remove_runs("sweep", storage=str(storage))):
            break
        left = listed(storage)
        outcomes.add(len(left))
        assert set(left.values()) <= {"succeeded"} and ("sweep" not in left or len(left) == 3)
        assert all(contents(storage / name) == contents(original / name) for name in left)
        if step % 2 and Removing.left_in(storage):
            raykiln.remove_runs("sweep", storage=str(storage))
        else:
            raykiln.gc(storage=str(storage), delete=True)
        stays = "sweep" in listed(storage)
        assert contents(storage) == (contents(original) if stays else {}) and stays <= ("sweep" in left)
    assert outcomes == {0, 1, 2, 3}


def test_a_trial_that_a_kill_left_stays_if_it_is_in_use_again(storage):
    sweep(storage)
    take_away = Removing.take_away

    def fail_at_the_trials(removing, hold):
        if hold.folder.store.name != "sweep":
            raise KeyboardInterrupt
        take_away(removing, hold)

    with mock.patch.object(Removing, "take_away", fail_at_the_trials), pytest.raises(KeyboardInterrupt):
        raykiln.remove_runs("sweep")
    storage.write_json("sweep-1/run.json", json.loads(storage.read("sweep-1/run.json")) | {"reason": "resumed"})
    assert f"{storage}/sweep-2" in [item.path for item in raykiln.gc().items if item.free]
    raykiln.gc(delete=True)
    assert storage.names_from("") == ["sweep-1"]


def test_files_that_cannot_be_deleted_are_an_error_and_the_next_gc_takes_them(storage):
    ended_run(storage, "run")
    with mock.patch("shutil.rmtree"), pytest.raises(OSError, match="cannot be deleted"):
        raykiln.remove_runs("run")
    assert not listed(storage) and raykiln.gc(delete=True).free_bytes and not storage.names_from("")
