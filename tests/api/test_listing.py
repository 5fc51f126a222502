"""`ls` and `list_runs`: filters, the limit, folding, and what differs."""

import functools
import json
import re
import time

import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.cli import listing
from raykiln.runs.folder import MirrorState
from raykiln.runs.references import locate_model
from support.runs import make_run

DAY = 86400


@functools.cache
def job(*overrides):
    return load_job({"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}}, list(overrides)).job


@pytest.fixture
def cli(cli):
    return cli.in_process()


@pytest.fixture
def add(cli):
    def add(run_id, *overrides, days=1, **changes):
        changes = {"status": "succeeded", "created_at": time.time() - days * DAY} | changes
        return make_run(cli.home / "runs", job(*overrides), run_id, **changes)

    return add


@pytest.fixture
def team(add):
    add("a", "tags.team=red", "tags.note=x=y", days=1, name="books-1", user="ann")
    add("b", "tags.team=blue", days=3, name="books-2", user="bob", status="failed")
    add("c", days=10, name="[old]", user="ann", kind="llm.finetune", status="stopped")
    add("d", "tags.team=red", days=40, name="wing", kind="mesh.transolver")


@pytest.fixture
def sweep(add):
    add("sweep", days=5, sweep=True)
    add("t1", "optimizer.lr=0.1", days=4, parent="sweep")
    add("t2", "optimizer.lr=0.2", days=3, parent="sweep", status="failed")
    add("base", days=2, parent="t1")
    add("alone", days=4.5, name="other")


def ids(**options):
    return [run.id for run in raykiln.list_runs(**options)]


def rows(result):
    return {line.split()[0]: line for line in result.stdout.splitlines()[1:]}


def test_filters_narrow_the_list(team, cli):
    cases = {
        "--status failed,stopped": "bc",
        "--status failed --status succeeded": "abd",
        "--kind llm": "abc",
        "--kind *.finetune": "c",
        "--kind ll": "",
        "--name books-*": "ab",
        "--name books": "",
        "--name [old]": "c",
        "--tag team": "abd",
        "--tag team=": "",
        "--tag team=red --tag note=x=y": "a",
        "--owner ann": "ac",
        "--since 4d": "ab",
        "--older-than 2d --since 30d": "bc",
        "--tag team=red --older-than 30d --status succeeded": "d",
    }
    assert {words: "".join(each["id"] for each in cli.json("ls", *words.split())) for words in cases} == cases
    assert ids(tag={"team": "red"}, owner="ann") == ids(tag="note", status=["succeeded"]) == ["a"]
    assert "No run passes" in cli("ls", "--owner", "eve").stderr
    assert re.search(r"OWNER(.|\n)* bob ", cli("ls").stdout) and "OWNER" not in cli("ls", "--owner", "ann").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"status": "faild"}, "Did you mean failed"),
        ({"since": "2"}, "--since: expected a time"),
        ({"older_than": "1 month"}, "--older-than: expected a time"),
        ({"since": "1d", "older_than": "2d"}, "Swap"),
        ({"name": ""}, "--name is empty"),
        ({"tag": "=red"}, "KEY=VALUE"),
        ({"limit": -1}, "0 for all"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        raykiln.list_runs(**options)


def test_the_status_filter_takes_the_drivers_life_into_account(add):
    add("dead", status="running")
    for folder in (add("live", days=2, status="running"), add("finishing", days=3, ended_at=time.time())):
        assert folder.leases.claim(1) and folder.leases.renew(1)
    assert [ids(status=each) for each in ("failed", "running", "succeeded")] == [["dead"], ["live", "finishing"], []]


def test_a_damaged_run_comes_first_and_never_passes_for_an_old_one(team, add):
    add("hurt", "tags.team=red").store.write("run.json", b"{")
    assert (ids(limit=2), ids(status="damaged"), ids(tag="team=red")) == (["hurt", "a"], ["hurt"], ["hurt", "a", "d"])
    assert ids(older_than="30d") == ["d"]


def test_only_the_table_has_a_limit_of_its_own_and_it_counts_the_rest(team, cli, monkeypatch):
    monkeypatch.setattr(listing, "ROWS", 1)
    assert list(rows(shown := cli("ls"))) == ["a"] and "the other 3" in shown.stderr
    assert list(rows(shown := cli("ls", "--kind", "llm", "--limit", 2))) == ["a", "b"] and "other 1" in shown.stderr
    assert len(rows(shown := cli("ls", "--limit", 0))) == 4 and "other" not in shown.stderr
    assert (len(cli.json("ls")), len(cli.json("ls", "--limit", 3)), len(ids())) == (4, 3, 4)


def test_the_table_folds_children_and_programs_still_get_every_run(sweep, cli):
    folded = rows(cli("ls"))
    assert list(folded) == ["alone", "sweep"] and folded["sweep"].endswith("+3 trials")
    assert list(rows(cli("ls", "--children"))) == ["alone", "sweep", "t2", "t1", "base"]
    assert [each["id"] for each in cli.json("ls")] == ids() == ["base", "t2", "t1", "alone", "sweep"]
    assert [each["id"] for each in cli.json("ls", "--no-children")] == ids(children=False) == ["alone", "sweep"]


def test_a_child_is_never_hidden_under_a_parent_that_is_not_listed(sweep, add, cli):
    assert "child of sweep" in rows(cli("ls", "--status", "failed"))["t2"]
    add("orphan", days=6, parent="removed")
    add("hen", days=7, parent="egg")
    add("egg", days=8, parent="hen")
    assert list(rows(cli("ls", "--older-than", "5d12h"))) == ["orphan", "hen", "egg"]


def test_runs_of_one_name_show_the_settings_that_differ(sweep, add, cli):
    add("x", "train.steps=5", "seed=1", name="books", places={"train.steps": "job.yaml:3"})
    add("y", "train.steps=7", "seed=2", "tags.note=late", name="books")
    shown = rows(cli("ls", "--children"))
    assert "train.steps=5 seed=1" in shown["x"] and "train.steps=7 seed=2 tags.note=late" in shown["y"]
    assert "optimizer.lr=0.1" in shown["t1"] and "optimizer.lr=0.2" in shown["t2"]
    assert "=" not in shown["alone"] and "DIFFERS" not in cli("ls", "--name", "other").stdout


@pytest.mark.parametrize("resolved", [True, False], ids=["today", "as 0.1.0 stored it"])
def test_the_json_has_tags_owner_and_settings_and_no_secret(add, cli, resolved):
    folder = add("a", "tags.team=red", "env.vars.REGION=north-7", "train.steps=5", user="ann")
    stored = folder.resolved_job()
    stored["env"]["pip"] = ["git+https://me:hunter2@127.0.0.1/x.git"]
    stored["tags"]["db"] = "postgres://me:hunter2@127.0.0.1/x"
    folder.control.remove("resolved.json")
    folder.store.write_json("control/resolved.json" if resolved else "job.yaml", stored)
    [run] = cli.json("ls", "--tag", "team=red")
    assert (run["owner"], run["tags"]["team"], run["settings"]["train.steps"]) == ("ann", "red", 5)
    assert run["settings"]["env.vars.REGION"] == "(withheld)" and not re.search("hunter2|north-7", json.dumps(run))
    assert run["tags"] == raykiln.open_run("a").tags


def test_an_mlflow_id_or_page_names_its_run_and_not_a_copy_of_it(add, cli):
    (folder := add("a", days=2)).write_mirror_state(MirrorState(mlflow_id := "5e" * 16, "1"))
    add("copy").store.copy_from(folder.store, ["mlflow.json"])
    page = raykiln.open_run("a").mlflow_url
    for reference in (mlflow_id, page, page.replace("?", "/artifacts/report.html?")):
        assert cli.json("status", reference)["id"] == "a"
        assert locate_model(reference) == str(folder.store)
    assert f"MLflow's run {'0' * 32}" in cli("status", "0" * 32, code=2).stderr
    refusal = cli("status", "http://me:hunter2@127.0.0.1:1/#/experiments/1", code=2).stderr
    assert "not of a run's page" in refusal and "hunter2" not in refusal
