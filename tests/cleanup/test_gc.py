import itertools
import shutil
import subprocess
from dataclasses import asdict
from unittest import mock

import pytest

import raykiln
from raykiln import InputError
from raykiln.api import space
from raykiln.client.bundle import Bundle
from raykiln.client.data import stage
from raykiln.kinds.llm.base import Base
from raykiln.kinds.llm.hf.screening import Allowed
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import cache_for, default_storage
from raykiln.runs.record import InputModel
from raykiln.runs.staged import MANIFEST_FILE, Staged
from raykiln.runs.trained import model_folder, require_checkpoint
from raykiln.services.embedded import rays_folder
from raykiln.storage.cache import cached
from raykiln.storage.eviction import entries_in
from raykiln.storage.home import home
from raykiln.storage.store import Store
from support.cleanup import age, contents, ended_run, killed_at, live_run, naming
from support.cli import eventually


def free_all(storage, **options):
    return raykiln.gc(storage=str(storage), older_than="0", delete=True, **options)


def steps(run):
    return sorted(each.step for each in run.checkpoints.committed())


def entry(cache, key, size=1000, days=None):
    made = cached(cache / "tokens", key, lambda store: store.write("data", b"x" * size))
    if days:
        age(made.root, days), age(made.parent.path(f".{key}.used"), days)
    return made


def is_cached(cache, key):
    build = mock.Mock(side_effect=lambda store: store.write("data", b"again"))
    assert cached(cache / "tokens", key, build).read("data")
    return not build.called


def staging(run, storage, path):
    path.write_text(path.name)
    manifest = stage({str(path): [path]}, cache_for(storage), lambda message: None)
    run.control.write_json(MANIFEST_FILE, asdict(manifest))
    return manifest.digests[str(path)]


@pytest.mark.parametrize("status", ["succeeded", "stopped", "failed"])
def test_the_model_and_the_newest_checkpoint_stay(anywhere, status):
    run = ended_run(anywhere, "run", status, steps=[1, 2, 3, 4], best=2)
    before = run.state(), sum(run.store.files().values())
    freed = free_all(anywhere).free_bytes
    assert steps(run) == [2, 4] and require_checkpoint(run).step == 2 and run.checkpoints.choose()[0].step == 4
    assert (run.state(), sum(run.store.files().values()) + freed) == before


def test_it_only_lists_unless_told_to_delete(cli, storage):
    ended_run(storage, "run", steps=[1, 2]), entry(cache_for(storage), "key")
    before, cli = contents(Store(home())), cli.in_process()
    result = cli("gc", "--older-than", "0")
    assert "step-000000001" in result.stdout and "gc --older-than 0 --delete" in result.stderr
    answer = cli.json("gc", "--max-size", "1KB")
    assert contents(Store(home())) == before and not answer["deleted"]
    assert answer["bytes"] == sum(path.stat().st_size for path in home().rglob("*") if path.is_file())
    assert "over --max-size" in cli("gc", "--max-size", "1KB", "--delete").stderr
    assert cli.json("gc")["bytes"] == answer["bytes"] - answer["free_bytes"]


def test_age_and_size_free_the_least_recently_used(storage):
    cache = cache_for(storage)
    for days in (2, 4, 6, 20, 40, 50):
        entry(cache, f"k{days}", 10_000, days)
    assert is_cached(cache, "k50")
    for options, left in [
        ({"older_than": "30d"}, "k2 k20 k4 k50 k6"),
        ({}, "k2 k4 k50 k6"),
        ({"max_size": "25KB"}, "k2 k50"),
        ({"max_size": "1GB", "older_than": "1d"}, "k50"),
    ]:
        raykiln.gc(delete=True, **options)
        assert (cache / "tokens").names() == left.split()


@pytest.mark.parametrize("bad", [{"older_than": "30"}, {"older_than": "-1d"}, {"max_size": "200"}, {"max_size": -1}])
def test_an_age_or_a_size_without_its_unit_is_refused(bad):
    with pytest.raises(InputError, match="such as"):
        raykiln.gc(delete=True, **bad)


def test_live_damaged_named_and_other_owners_checkpoints_stay(storage):
    runs = [live_run(storage, "live", steps=[1, 2]), ended_run(storage, "trial", steps=[1, 2], parent="live")]
    runs += [ended_run(storage, name, steps=[1, 2]) for name in ("damaged", "named")]
    storage.write("damaged/run.json", b"{")
    naming(runs[0], command=f"python a.py --from {runs[3].checkpoints.folder(1, 1)}/weights")
    others = ended_run(storage, "others", steps=[1, 2], user="somebody-else")
    assert free_all(storage).free_bytes == 0
    free_all(storage, any_owner=True)
    assert [steps(run) for run in runs] == [[1, 2]] * 4 and steps(others) == [2]


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize(
    "damage",
    [lambda at: at.write("weights", b"?"), lambda at: at.remove("weights"), lambda at: at.write("manifest.json", b"{")],
)
def test_older_checkpoints_stay_if_a_needed_one_is_damaged(storage, step, damage):
    run = ended_run(storage, "run", "stopped", steps=[1, 2, 3, 4], best=2)
    damage(run.checkpoints.folder(step, 1))
    before = contents(storage)
    assert free_all(storage).free_bytes == 0 and contents(storage) == before


def test_a_run_that_is_resumed_after_the_listing_keeps_its_checkpoints(storage):
    run, choose = ended_run(storage, "run", "stopped", steps=[1, 2]), space._choose

    def resume_first(*arguments):
        assert run.claim_after(run.leases.newest(), run.record())
        return choose(*arguments)

    with mock.patch.object(space, "_choose", resume_first):
        assert free_all(storage).free_bytes == 0
    assert steps(run) == [1, 2]


def test_no_link_is_followed_and_nothing_foreign_leaves_a_cache(storage, tmp_path, monkeypatch):
    outside, cache = Store(tmp_path / "outside"), Store(tmp_path / "shared")
    monkeypatch.setenv("RAYKILN_CACHE", str(cache))
    storage.root.mkdir(parents=True)
    storage.path("linked").symlink_to(ended_run(outside, "linked", steps=[1, 2]).store.root)
    for name, part in {"all": "checkpoints", "one": "checkpoints/step-000000001.attempt-000001"}.items():
        inside = ended_run(storage, name, steps=[1, 2]).store.path(part)
        inside.symlink_to(shutil.move(inside, outside.path(name)))
    for name in ("pip/wheel", ".pip.lock", "files/notes.txt", "downloads/0123456789abcdef/film"):
        cache.write(name, b"mine")
    cache.path("tokens").symlink_to(entry(outside, "key").parent.root)
    before = contents(outside), cache.usage()
    free_all(storage)
    assert (contents(outside), cache.usage()) == before


def test_what_was_used_since_a_live_run_began_stays(storage):
    cache = cache_for(storage)
    entry(cache, "idle", days=9), entry(cache, "used", days=9)
    live_run(storage, "live")
    assert is_cached(cache, "used")
    free_all(storage)
    assert (cache / "tokens").names() == ["used"]


def test_an_entry_that_is_used_after_the_listing_stays(storage):
    entry(cache := cache_for(storage), "key", days=9)
    [listed] = entries_in(cache, cache.usage(), ())
    assert is_cached(cache, "key") and not listed.evict() and is_cached(cache, "key")


def test_a_build_under_way_stays_and_a_killed_one_goes(storage):
    def build(store):
        store.write("data", b"half")
        free_all(storage)

    cache = cache_for(storage)
    assert cached(cache / "tokens", "key", build).read("data") == b"half"
    cache.write("tokens/.key.partial/data", b"half")
    assert raykiln.gc(delete=True).free_bytes == 4 and is_cached(cache, "key")


def test_staged_files_stay_for_every_job_that_may_still_read_them(anywhere, tmp_path):
    runs = [ended_run(anywhere, status, status) for status in ("succeeded", "stopped", "failed")]
    runs += [RunFolder(anywhere / "emitted"), live_run(anywhere, "live")]
    digests = [staging(run, anywhere, tmp_path / f"{run.store.name}.csv") for run in runs]
    trees = [Staged.of(run) for run in (runs[0], runs[-1])]
    for tree in trees:
        tree.require()
    age(home(), 9), age(tmp_path, 9)
    if anywhere.remote:  # An object's time cannot be set, so the run begins later.
        runs[-1].write_record(runs[-1].record().but(created_at=4e9))
    free_all(anywhere)
    assert (cache_for(anywhere) / "files").names() == sorted(digests[1:])
    assert [tree.root.exists() for tree in trees] == [False, True] and not Store(home() / "cache/downloads").names()


def test_a_models_base_and_an_unfinished_runs_inputs_stay_in_the_cache(anywhere):
    cache = cache_for(anywhere)
    base, held, done = (entry(cache, key) for key in ("base", "held", "done"))
    for name, status, at in [("tuned", "succeeded", done), ("job", "stopped", held)]:
        run = ended_run(anywhere, name, status, inputs=[InputModel(key="base", model="models:/a/1", location=str(at))])
    Base("/gone", "base", base, Allowed()).write(model_folder(run.beside("tuned")))
    free_all(anywhere)
    assert [is_cached(cache, key) for key in ("base", "held", "done")] == [True, True, False]


def test_the_runs_of_another_storage_that_shares_the_cache_count(storage, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYKILN_CACHE", str(tmp_path / "shared"))
    run = ended_run(other := Store(tmp_path / "other"), "run", "stopped")
    Bundle().keep_in(run)
    staging(run, other, tmp_path / "only.csv")
    monkeypatch.setenv("RAYKILN_HOME", str(tmp_path / "a colleague's home"))
    assert free_all(default_storage()).free_bytes == 0

    entry(cache := cache_for(other), "key")
    warnings = []
    with mock.patch.object(RunFolder, "state", side_effect=OSError("Stale file handle")):
        assert free_all(default_storage(), notify=warnings.append).free_bytes == 0
    assert "Stale file handle" in warnings[0] and is_cached(cache, "key")


def test_a_home_behind_a_link_keeps_what_was_named_by_its_real_path(tmp_path, monkeypatch):
    digest = staging(ended_run(storage := default_storage(), "run", "stopped"), storage, tmp_path / "only.csv")
    entry(cache := cache_for(storage), "key")
    (tmp_path / "link").symlink_to(home())
    monkeypatch.setenv("RAYKILN_HOME", str(tmp_path / "link"))
    free_all(default_storage())
    assert (cache / "files").names() == [digest] and not is_cached(cache, "key")


def test_rays_logs_go_unless_they_are_open_or_a_live_jobs(storage, tmp_path):
    ray, foreign = Store(rays_folder(str(tmp_path)) / "ray"), Store(tmp_path / "raykiln-foreign/ray")
    logs, services = ray / "session_1/logs", Store(home() / "services")
    for store, name in [(logs, "raylet.out"), (logs, "old/worker.out"), (ray, "session_1/ports.json")]:
        store.write(name, b"text")
    foreign.write("session_1/logs/worker.out", b"text"), services.write("ray.log.1", b"text")
    ray.path("session_latest").symlink_to(ray.path("session_1"))
    age(tmp_path, 9)
    live_run(storage, "live"), logs.write("job-driver.log", b"text")
    with logs.path("raylet.out").open("a"):
        assert free_all(storage).free_bytes == 8
    assert list(ray.files()) == [
        f"session_1/{name}" for name in ("logs/job-driver.log", "logs/raylet.out", "ports.json")
    ]
    assert foreign.files() and not services.exists("ray.log.1")


def test_a_busy_worker_on_this_node_counts_as_a_live_job(storage, tmp_path):
    (logs := Store(rays_folder(str(tmp_path)) / "ray/session_1/logs")).write("worker.out", b"")
    cache = cache_for(storage)
    entry(cache, "idle", days=9), entry(cache, "used")
    worker = ["ray::Worker", "-c", "echo up; read line"]
    with (
        logs.path("worker.out").open("a") as log,
        subprocess.Popen(worker, executable="bash", stdin=subprocess.PIPE, stdout=log),
    ):
        eventually(lambda: logs.read("worker.out"))  # A process has no title until it has been loaded.
        free_all(storage)
    assert (cache / "tokens").names() == ["used"]


def test_a_kill_at_any_step_leaves_the_run_and_the_cache_usable_and_the_next_gc_finishes(anywhere):
    ended_run(original := anywhere / "original", "run", "stopped", steps=[1, 2, 3], best=2)
    for step in itertools.count():
        (storage := anywhere / str(step)).copy_from(original)
        run, cache = RunFolder(storage / "run"), cache_for(storage)
        entry(cache, "key")
        if not killed_at(step, lambda: free_all(storage)):
            break
        assert run.state().status == "stopped" and require_checkpoint(run).step == 2 and steps(run)[-1] == 3
        assert not any(each.damaged_files() for each in run.checkpoints.committed())
        if step % 2:
            is_cached(cache, "key")
        free_all(storage)
        assert len({name.partition("/")[0] for name in run.checkpoints.store.usage()}) == 2
        assert [name for name, each in cache.usage().items() if each.bytes] == []
    assert step > 5
