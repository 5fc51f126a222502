"""`map` in one process. `test_on_ray.py` holds several workers to these answers."""

import random
import subprocess
import sys
import tracemalloc

import pytest

import raykiln
from raykiln import sdk
from raykiln.engines.tasks.context import items_store
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder
from raykiln.spec.placement import Placement


def test_an_item_draws_by_the_seed_the_maps_name_and_its_index(work):
    result, again, other = (work("drawing", {"seed": seed}).result for seed in (0, 0, 1))
    assert result == again
    assert [each[1:] for each in result["by_index"]] == [each[1:] for each in result["first"][:3]]
    distinct = [*result["first"], *result["renamed"], *result["nested"][0], *result["nested"][1], *other["first"]]
    numbers = [number for each in distinct for number in each[1:]]
    assert len(set(numbers)) == len(numbers) == 66


def test_a_map_leaves_the_draws_around_it_as_they_were(work):
    assert work("drawing").result["around"] == work("without_maps").result["around"]


def test_outside_a_run_it_is_a_seeded_loop():
    random.seed(5)
    first = sdk.map(lambda item: (item, random.random()), iter("ab"))
    assert random.random() == random.Random(5).random()
    assert first == sdk.map(lambda item: (item, random.random()), "ab") and first[0][1] != first[1][1]
    assert sdk.map(str, []) == []


def test_an_item_that_imports_torch_itself_is_seeded_too():
    script = "from raykiln import sdk; draw = lambda _: __import__('torch').rand(1).item(); "
    script += "print(sdk.map(draw, [0]) == sdk.map(draw, [0]))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_the_results_keep_their_order_when_quick_and_slow_items_mix(work):
    run = work("uneven")
    assert run.result["items"] == [index**2 for index in range(100)]
    assert (run.step, run.progress.total_steps) == (100, 100)


@pytest.mark.parametrize("how", ["loss", "gpu"])
def test_after_a_loss_only_the_unfinished_items_run_again(work, calls, how):
    run = work("breaking", calls=str(calls), how=how)
    assert calls.read_text().split() == ["0", "1", "2", "broke", "3", "4", "5"]
    assert [each.from_step for each in run.record.attempts] == [0, 3]
    assert run.result["items"] == work("drawing").result["first"]
    assert not items_store(run.folder).files()


@pytest.mark.faults
def test_finished_items_survive_a_kill_of_the_process(work, calls, cli):
    job = cli.job(
        "killed", kind="work", do="works:breaking", given={"calls": str(calls), "how": "kill", "seconds": 0.3}
    )
    killed = cli.start("run", job, "--local", env={"PYTHONPATH": sys.path[0]})
    killed.communicate()
    assert killed.returncode == -9
    run = raykiln.resume("killed", local=True)
    assert calls.read_text().split() == ["0", "1", "2", "broke", "3", "4", "5"]
    assert run.result["items"] == work("drawing").result["first"]


@pytest.mark.faults
def test_finished_items_survive_in_a_bucket_too(work, calls, bucket, monkeypatch):
    monkeypatch.setenv("RAYKILN_STORAGE", bucket)
    run = work("breaking", calls=str(calls), how="loss")
    assert run.folder.store.remote and not items_store(run.folder).files()
    assert calls.read_text().split() == ["0", "1", "2", "broke", "3", "4", "5"]


def test_an_error_names_its_item_and_a_damaged_result_is_computed_again(work, calls):
    run = work("breaking", calls=str(calls), how="bug")
    assert run.reason == "Item 3 of the map draws raised KeyError: 'missing'" and len(run.record.attempts) == 1
    assert 'works.py", line' in "".join(each.read_text() for each in (run.dir / "logs").iterdir())
    [first] = run.dir.glob("items/**/0+1")
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    run = raykiln.resume(run, local=True)
    assert calls.read_text().split() == ["0", "1", "2", "broke", "0", "3", "4", "5"]
    assert run.result["items"] == work("drawing").result["first"]


def test_items_from_before_a_change_of_the_data_are_not_used(work, calls, tmp_path):
    (file := tmp_path / "data.txt").write_text("old")
    run = work("reading", {"file": str(file)}, calls=str(calls))
    assert run.status == "failed"
    file.write_text("newer")
    assert raykiln.resume(run, local=True).result["items"] == ["newer"] * 3


def test_a_stop_comes_between_items_and_loses_none(work, calls):
    run = work("stopping", calls=str(calls))
    assert (run.status, calls.read_text().split()) == ("stopped", ["0"])
    assert raykiln.resume(run, local=True).result["items"] == [0, 1, 2, 3]
    assert calls.read_text().split() == ["0", "1", "2", "3"]


def test_an_item_cannot_write_to_an_array_that_it_shares(work):
    assert "read-only" in work("writing_to_shared").reason


@pytest.mark.parametrize("where", ["function", "item", "result"])
def test_what_could_not_go_to_another_worker_is_refused_on_one_too(work, where):
    assert (
        "of the map locks cannot go between workers: cannot pickle '_thread.lock'"
        in work("holding_a_lock", where=where).reason
    )


def test_a_map_in_the_driver_is_refused_with_the_fix(work):
    assert "Put @on_workers above" in work("drawing", {"in_driver": True}).reason


@sdk.on_workers
def peak_beyond_results(attempt, journal, count):
    sdk.map(str, [0])  # For its imports.
    tracemalloc.start()
    results = sdk.map(lambda index: b"%1000d" % index, range(count))
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert int(results[-1]) == count - 1 and held > count * 1000
    return peak - sum(map(sys.getsizeof, [results, *results]))


def test_ten_times_the_items_take_no_more_memory_than_their_results(tmp_path):
    attempt = Attempt(sdk.Job(kind="none"), RunFolder(sdk.Store(tmp_path)), 1, Placement(1), local=True)
    assert peak_beyond_results(attempt, 10_000) < peak_beyond_results(attempt, 1000) + (1 << 20)
