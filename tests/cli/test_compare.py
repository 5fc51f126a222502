"""`compare`, on run folders made by hand."""

import shutil
from html.parser import HTMLParser

import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.driver.sweeps.trials import Trial, write_trials
from raykiln.runs.record import Origin
from support.runs import make_run

NASTY = '<script>alert(1)</script> $x^$ & "q"'


@pytest.fixture
def cli(cli):
    return cli.in_process()


@pytest.fixture
def runs(cli):
    def finished(name, lr, seed, losses, **others):
        values = {
            "kind": "llm.pretrain",
            "name": name,
            "seed": seed,
            "data": {"files": "stdlib:os.py"},
            "optimizer": {"lr": lr},
        }
        folder = make_run(
            cli.home / "runs", load_job(values | others).job, status="succeeded", result={"val_loss": losses[-1]}
        )
        with folder.journal(1) as journal:
            for step, loss in enumerate(losses, start=1):
                journal.log(10 * step, {"val/loss": loss})
        return folder.store.root.name

    slow = [finished("slow", 1e-4, seed, [5, 4, 3 + seed]) for seed in (0, 1)]
    return [*slow, finished(NASTY, 1e-3, 0, [4, 3.4, 2], tags={"note": NASTY})]


def test_it_shows_what_differs_the_spread_and_the_steps_to_a_common_loss(cli, runs):
    table = cli.json("compare", *runs)
    slow, fast = table["rows"]
    assert (slow["settings"], slow["runs"]) == ({"optimizer.lr": 1e-4, "tags.note": None}, runs[:2])
    assert slow["results"]["val_loss"] == pytest.approx({"mean": 3.5, "spread": 0.5**0.5})
    assert (table["common_level"], slow["steps_to_common_level"], fast["steps_to_common_level"]) == (3.5, 30, 20)
    printed = cli("compare", *runs).stdout
    assert "3.5 ± 0.71" in printed and "model.width" not in printed


def test_a_secret_that_a_run_has_stored_is_not_shown(cli, runs):
    job = cli.home / "runs" / runs[2] / "job.yaml"
    job.write_text(job.read_text().replace("vars: {}", "vars: {PGPASSWORD: hunter2, THREADS: many}"))
    settings = raykiln.compare(*runs).to_json()["rows"][1]["settings"]
    assert (settings["env.vars.PGPASSWORD"], settings["env.vars.THREADS"]) == ("(withheld)", "many")


def test_the_page_is_whole_in_itself_and_names_stay_text(cli, runs):
    cli("compare", *runs, "--html", "page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((cli.cwd / "page.html").read_text())
    assert texts.count(NASTY) == 2 and "script" not in dict(tags)
    assert [attributes["src"][:18] for _, attributes in tags if {"src", "href"} & set(attributes)] == [
        "data:image/svg+xml"
    ]


def test_the_page_replaces_a_file_only_when_asked(cli, runs):
    (page := cli.cwd / "results.vtu").write_text("a week of solving")
    assert "--overwrite" in cli("compare", *runs, "--html", page, code=2).stderr
    assert page.read_text() == "a week of solving"
    cli("compare", *runs, "--html", page, "--overwrite")
    assert page.read_text().startswith("<!doctype html>")


@pytest.fixture
def finished(tmp_path):
    def make(seed, loss, overrides=(), inputs=None, **record):
        job = load_job({"kind": "llm.pretrain", "seed": seed, "data": {"files": "stdlib:os.py"}}, overrides).job
        record = {"status": "succeeded", "result": {"val_loss": loss}, "data_fingerprint": "aaaa"} | record
        folder = make_run(tmp_path / "home/runs", job, **record)
        if inputs:
            folder.control.write_json("inputs.json", inputs)
        with folder.journal(1) as journal:
            for step, value in ((10, 9.0), (20, loss)):
                journal.log(step, {"val/loss": value, "val/bits_per_byte": 10 - value / 2 - step / 10})
        return folder.store.root

    return make


def means(comparison):
    return [row["results"]["val_loss"]["mean"] for row in comparison.to_json()["rows"]]


@pytest.mark.parametrize(
    ("other", "origins", "has_level"),
    [
        ({"data_fingerprint": "bbbb"}, [{"data": "aaaa"}, {"data": "bbbb"}], False),
        ({"code_digest": "cccc"}, [{"code": None}, {"code": "cccc"}], False),
        (
            {"forked_from": Origin(run="abc", step=5, dir="")},
            [{"forked_from": None}, {"forked_from": "abc at step 5"}],
            True,
        ),
        ({"status": "stopped"}, [{}, {}], True),
    ],
)
def test_only_seeds_are_averaged_and_the_rows_say_what_parts_them(finished, other, origins, has_level):
    comparison = raykiln.compare(finished(0, 3.0), finished(1, 3.06), finished(2, 3.5, **other))
    assert means(comparison) == pytest.approx([3.03, 3.5])
    assert [row["origin"] for row in comparison.to_json()["rows"]] == origins
    assert all(value in comparison.table()[2] for value in origins[1].values())
    assert (comparison.common_level() is not None, bool(comparison.notes())) == (has_level, not has_level)


def test_the_code_of_runs_that_recorded_no_digest_is_told_by_its_copy(finished):
    folders = [finished(seed, loss) for seed, loss in enumerate((3, 4, 9))]
    for folder, code in zip(folders, (b"one", b"one", b"two"), strict=True):
        (folder / "control/code.zip").write_bytes(code)
    assert means(raykiln.compare(*folders)) == [3.5, 9]


def test_seeds_that_split_the_same_files_in_their_own_way_share_a_row(finished):
    first, second = (finished(seed, 3 + seed, inputs={"/a": "1"}, data_fingerprint=f"f{seed}") for seed in (0, 1))
    assert means(raykiln.compare(first, second)) == [3.5]
    assert means(raykiln.compare(first, finished(1, 4, inputs={"/a": "2"}, data_fingerprint="f1"))) == [3, 4]
    assert means(raykiln.compare(first, finished(0, 4, inputs={"/a": "1"}, data_fingerprint="f1"))) == [3, 4]


def test_a_copied_folder_is_no_further_seed(finished, tmp_path):
    first = finished(0, 3)
    assert means(raykiln.compare(first, shutil.copytree(first, tmp_path / "copy"), finished(1, 4))) == [3.5]


def test_the_common_level_is_of_a_figure_that_means_the_same_in_every_row(finished):
    text = {"/a.txt": "1"}
    base = finished(0, 2, ["data.tokenizer=bytes"], text)
    by_byte = raykiln.compare(base, finished(0, 6, ["data.tokenizer=bpe:2048"], text, data_fingerprint="bbbb"))
    assert (by_byte.objective.metric, by_byte.common_level()) == ("val/bits_per_byte", 4.5)
    other_text = raykiln.compare(base, finished(0, 6, ["data.tokenizer=bytes", "data.val_fraction=0.5"], text))
    assert other_text.common_level() is None and "changes the validation text" in other_text.to_json()["incomparable"]
    edited = finished(0, 6, ["data.tokenizer=bytes", "train.clip=2"], {"/a.txt": "2"}, data_fingerprint="bbbb")
    assert raykiln.compare(base, edited).common_level() is None


def test_a_sweeps_missing_and_damaged_trials_are_named(cli, finished):
    whole, gone, damaged = (finished(0, 3, [f"train.clip={clip}"]) for clip in (1, 2, 3))
    job = load_job(whole / "job.yaml", {"tune.space.train.clip": "grid(1, 2, 3)"}).job
    sweep = make_run(whole.parent, job, sweep=True, status="succeeded")
    folders = enumerate((whole, gone, damaged), start=1)
    write_trials(sweep, [Trial(n, each.name, n, {"train.clip": n}, 0, "succeeded", 3) for n, each in folders])
    shutil.rmtree(gone)
    (damaged / "run.json").write_text("")
    table = raykiln.compare(sweep.store.root).to_json()
    assert [row["runs"] for row in table["rows"]] == [[whole.name]]
    assert [(each["trial"], each["run"]) for each in table["left_out"]] == [(2, gone.name), (3, damaged.name)]
    printed = cli("compare", sweep.store.name).stdout
    assert f"{gone} is missing" in printed and f"{damaged}/run.json is damaged" in printed
