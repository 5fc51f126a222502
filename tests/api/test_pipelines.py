"""A file of several jobs runs them in order, and run again it repeats only what has changed."""

import json
import shutil
import signal
import time

import pytest

import raykiln
from raykiln import InputError
from raykiln.api.following import follow
from raykiln.checks.job import read_job, submitted_job
from raykiln.checks.pipeline import load_pipeline
from raykiln.client.planning import decide
from raykiln.client.startup_status import end_unstarted
from raykiln.client.target import Target
from raykiln.runs.folder import RunFolder
from raykiln.runs.references import awaited_folders
from support.cli import PLUGIN, eventually

CHAIN = """\
kind: sum
steps: 3
jobs:
  first: {steps: 5}
  second:
    base: first
  aside: {}
  score:
    kind: evaluate
    model: second
    data: {files: rows.csv}
"""


@pytest.fixture(autouse=True)
def plug_in(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def chain(tmp_path):
    (tmp_path / "rows.csv").write_text("x\n1\n10\n")
    (path := tmp_path / "chain.yaml").write_text(CHAIN)
    return path


def actions(pipeline):
    return " ".join(job.action for job in pipeline.jobs.values())


def test_a_pipeline_repeats_only_what_has_changed(chain, tmp_path):
    done = raykiln.run(chain, local=True)
    assert (done.status, actions(done), done["score"].result) == (
        "succeeded",
        "start start start start",
        {"largest": 18},
    )
    assert done["second"].record.inputs[0].run == done["first"].id

    same = raykiln.run(chain, ["priority=3", "second.steps=3", "first.tags.note=x", "name=other"], local=True)
    assert actions(same) == "keep keep keep keep"

    changed = raykiln.run(chain, ["second.steps=4"], local=True)
    assert (actions(changed), changed["score"].result) == ("keep start keep start", {"largest": 19})
    assert changed.jobs["second"].why == f"steps changed since run {done['second'].id}"
    assert changed.jobs["score"].why.startswith("the job second changed")

    (tmp_path / "rows.csv").write_text("x\n1\n20\n")
    assert actions(raykiln.check(chain)) == "keep keep keep start"
    assert "rows.csv" in raykiln.check(chain).jobs["score"].why
    (tmp_path / "rows.csv").write_text("x\n1\n10\n")
    shutil.rmtree(done["first"].dir)
    assert actions(raykiln.run(chain, local=True)) == "start start keep start"


def test_the_users_code_and_variables_count_but_not_the_other_jobs_in_the_file(tmp_path):
    (script := tmp_path / "work.py").write_text("print(1)\n")
    (path := tmp_path / "p.yaml").write_text(text := "jobs:\n  work: {kind: script, command: python work.py}\n")
    assert raykiln.run(path, local=True).status == "succeeded"
    path.write_text(text + "  more: {kind: sum, after: work}\n")
    assert actions(raykiln.check(path)) == "keep start"
    assert raykiln.check(path, ["env.vars.RATE=2"]).jobs["work"].why.startswith("env.vars.RATE changed")
    script.write_text("print(2)\n")
    assert raykiln.check(path).jobs["work"].why.startswith("the file work.py changed")


def run_id(job, *overrides, local=False):
    pipeline = load_pipeline(read_job({"jobs": {"it": job}}), overrides, None)
    return decide(pipeline, "it", {}, print, local).fingerprint.run_id


SCRIPT, PRETRAIN = (
    {"kind": "script", "command": "printenv"},
    {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}},
)


@pytest.mark.parametrize(
    ("job", "change", "counts"),
    [
        (SCRIPT, "env.vars.RATE=2", True),  # Its folder is empty.
        (SCRIPT, "resources.workers=2", True),
        (SCRIPT, "tags.note=x", False),
        ({"kind": "torch", "task": "fractions:Fraction", "train": {"steps": 1}}, "env.vars.RATE=2", True),
        (PRETRAIN, "env.pip=tokenizers==0.20", True),
        (PRETRAIN, "train.patience=2", True),
        (PRETRAIN, "train.eval_every=2", True),
        (PRETRAIN, "train.precision=bf16", True),
        (PRETRAIN, "seed=1", True),
        (PRETRAIN, "env.vars.NCCL_DEBUG=INFO", False),
        (PRETRAIN, "resources.workers=2", False),
    ],
)
def test_what_a_resume_may_change_counts_where_it_changes_the_answer(job, change, counts, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    job = job | {"folder": str(empty)} if job is SCRIPT else job
    assert (run_id(job) != run_id(job, change)) == counts


def test_a_script_that_ran_locally_stands_only_for_a_run_on_one_worker(tmp_path):
    (empty := tmp_path / "empty").mkdir()
    job, two = SCRIPT | {"folder": str(empty)}, "resources.workers=2"
    assert run_id(job) == run_id(job, two, local=True) != run_id(job, two)
    assert run_id(PRETRAIN, two, local=True) == run_id(PRETRAIN, two)


def copy_of_project(chain, name):
    (folder := chain.parent / name).mkdir()
    shutil.copy(chain.with_name("rows.csv"), folder)
    return shutil.copy(chain, folder)


def test_a_copy_of_the_project_finds_the_runs_while_its_data_is_the_same(chain, tmp_path):
    chain.write_text("jobs: {first: {kind: sum}, score: {kind: evaluate, model: first, data: {files: '*.csv'}}}")
    done, copy = raykiln.run(chain, local=True), copy_of_project(chain, "copy [1]")
    assert actions(raykiln.check(copy)) == "keep keep"
    (tmp_path / "copy [1]/rows.csv").write_text("x\n2\n")
    assert raykiln.check(copy).jobs["score"].why == f"the data in ./*.csv changed since run {done['score'].id}"


def test_a_run_that_another_copy_left_unfinished_is_resumed_only_there(chain, tmp_path):
    for name in ("mine", "yours"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows.txt").write_text("1")
        job = {"kind": "script", "command": f"test -e {tmp_path / 'gate'}", "data": {"rows": "rows.txt"}}
        (tmp_path / name / "p.yaml").write_text(json.dumps({"jobs": {"work": job}}))
    with pytest.raises(raykiln.PipelineFailed):
        raykiln.run("mine/p.yaml", local=True)
    (tmp_path / "gate").touch()
    yours = raykiln.run("yours/p.yaml", local=True)
    assert (actions(yours), actions(raykiln.run("mine/p.yaml", local=True))) == ("start", "resume")
    assert raykiln.check("yours/p.yaml").jobs["work"].run.id == yours["work"].id


def test_a_failure_holds_up_only_the_jobs_that_name_it_and_is_resumed(chain, cli, tmp_path):
    (gate := tmp_path / "gate").write_text("shut")
    here, words = cli.in_process(), ("run", chain, f"first.gate={gate}", "--local")
    failed = here.json(*words, code=1)
    found = [(job["action"], job["run"] and job["run"]["status"]) for job in failed["jobs"].values()]
    assert found == [("start", "failed"), ("skip", None), ("start", "succeeded"), ("skip", None)]
    assert (failed["status"], failed["jobs"]["second"]["why"]) == ("failed", "first failed")
    gate.write_text("")
    again = here(*words, "experiment=other")
    first = failed["jobs"]["first"]["run"]["id"]
    assert f"first: resuming run {first}, as it failed: RuntimeError: the gate was shut." in again.stderr
    assert "Pipeline chain succeeded" in again.stdout and "largest 18" in again.stdout


def test_a_wrong_option_of_a_model_is_bad_input_and_names_its_key(chain, cli):
    ended = cli.in_process()("run", chain, "score.options.tims=2", "--local", code=2)
    assert "options.tims: unknown key" in ended.stderr


def test_ctrl_c_stops_at_a_checkpoint_and_starts_no_further_job(chain, cli, tmp_path):
    change = f"first.gate={tmp_path / 'gate'}"
    with cli.start("run", chain, change, "--local", "--json") as process:
        try:
            eventually(lambda: any(run.step for run in raykiln.list_runs()))
            assert actions(raykiln.check(chain, [change])) == "follow start start start"
        finally:
            process.send_signal(signal.SIGINT)
        stopped = json.loads(process.communicate()[0])
    assert (process.returncode, stopped["status"], len(raykiln.list_runs())) == (130, "stopped", 1)
    (tmp_path / "gate").touch()
    done = raykiln.run(chain, [change], local=True)
    assert (actions(done), done["first"].record.attempts[-1].from_step) == ("resume start start start", 1)


def test_all_jobs_are_submitted_at_once_and_found_again_however_they_stand(chain, monkeypatch):
    """A local target writes each run's folder and starts no driver, so the runs stay queued."""
    monkeypatch.setattr(Target, "choose", lambda *_, **__: Target(None, None, local=True))
    submitted = raykiln.submit(chain)
    assert (submitted.status, actions(raykiln.submit(chain))) == ("queued", "follow follow follow follow")
    awaited = [awaited_folders(submitted_job(run.folder)) for run in submitted.runs.values()]
    assert awaited == [[], [submitted["first"].folder], [], [submitted["second"].folder]]
    with pytest.raises(TimeoutError):
        submitted.wait(timeout=0)
    for run in submitted.runs.values():
        end_unstarted(run.folder, run.record.ended("stopped", "the user stopped it", time.time()))
    assert submitted.wait().status == "stopped"
    again = raykiln.submit(chain)
    for run in again.runs.values():
        follow(run, print, None, local=True)
    assert (actions(again), again.wait()["score"].result) == ("resume resume resume resume", {"largest": 18})


def test_stop_ends_the_last_job_first_and_leaves_finished_runs_alone(chain, monkeypatch):
    monkeypatch.setattr(Target, "choose", lambda *_, **__: Target(None, None, local=True))
    submitted, asked, request_stop = raykiln.submit(chain), [], RunFolder.request_stop
    follow(submitted["aside"], print, None, local=True)

    def stop_and_let_its_driver_see(folder, request):
        request_stop(folder, request)
        asked.append((folder.record().name, request.now))
        follow(raykiln.Run(folder), print, None, local=True)

    monkeypatch.setattr(RunFolder, "request_stop", stop_and_let_its_driver_see)
    assert submitted.stop(now=True).status == "stopped"
    assert asked == [("score", True), ("second", True), ("first", True)]
    assert [run.status for run in submitted.runs.values()] == ["stopped", "stopped", "succeeded", "stopped"]
    assert actions(raykiln.check(chain)) == "resume resume keep resume"


MISTAKES = [
    ("base: first", "base: frist", ":6 second.base: the pipeline has no job 'frist'. Did you mean first?"),
    ("base: first", "after: [first, gpt2]", ":6 second.after.1: the pipeline has no job 'gpt2'. Choose from"),
    ("{steps: 5}", "{after: score}", ":4 first.after: first waits for score waits for second waits for first"),
    ("base: first", "base: second", ":6 second.base: second waits for second"),
    ("base: first", "bsae: first", ":6 second.bsae: unknown key. Did you mean base?"),
    ("base: first", "tune: {space: {base: 'grid(first, aside)'}}", "cannot range over a pipeline's jobs"),
    ("steps: 3", "stpes: 3", ":2 stpes: no job of the pipeline has this key. Did you mean steps?"),
    ("kind: evaluate", "kind: evalute", ":9 score.kind: there is no kind 'evalute'"),
    ("    model: second\n", "", ":8 score.model: is required"),
    ("rows.csv", "gone.csv", ":11 score.data.files: "),
    ("aside: {}", "aside:", ":7 jobs.aside: expected a job's `key: value` lines"),
    ("aside: {}", "a.b: {}", ":7 jobs.a.b: a job's name starts with a letter"),
    ("aside: {}", "first: {}", ":7 jobs.first: duplicate key"),
    ("aside: {}", "aside: {env: {secrets: NOT_SET_ANYWHERE}}", ":7 aside.env.secrets"),
    (
        "{steps: 5}",
        "{kind: script, command: date, steps: null}",
        ":6 second.base: first is of kind script, which has no",
    ),
]


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=[case[1] for case in MISTAKES])
def test_a_mistake_in_any_job_names_its_line_and_starts_none(chain, old, new, message):
    chain.write_text(CHAIN.replace(old, new))
    with pytest.raises(InputError) as caught:
        raykiln.run(chain, local=True)
    assert message in str(caught.value) and str(caught.value).startswith(str(chain))
    assert raykiln.list_runs() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: raykiln.check(path, ["secnd.steps=1"]), "has no job 'secnd'. Did you mean second"),
        (lambda path: raykiln.check(path, ["second=1"]), "is a job. Name one of its keys"),
        (lambda path: raykiln.check(path, ["second.steps=0"]), "override second.steps: expected at least 1"),
        (lambda path: raykiln.run(path, run_id="one", local=True), "--id and --from are for one job"),
        (lambda path: raykiln.tune(path, local=True), "This is a pipeline"),
        (lambda path: raykiln.verify(path, local=True), ":3 jobs: makes this a pipeline"),
    ],
)
def test_what_does_not_suit_a_pipeline_is_refused(chain, call, message):
    with pytest.raises(InputError, match=message):
        call(chain)


def test_shared_keys_merge_into_the_jobs_that_have_them_and_an_override_wins():
    text = {"files": "stdlib:os.py"}
    jobs = {
        "score": {"kind": "evaluate", "model": "train"},
        "train": {"kind": "llm.pretrain", "data": text, "train": {"steps": 50}, "seed": 1},
    }
    values = {"train": {"steps": 9, "batch": 6}, "data": {"tokenizer": "bpe:300"}, "jobs": jobs}
    pipeline = load_pipeline(read_job(values), ["seed=7", "train.train.clip=2"], None)
    assert list(pipeline.needs.items()) == [("train", []), ("score", ["train"])]
    train, score = (pipeline.load(name, {"train": "/run"}).job for name in pipeline.needs)
    assert (train.train.steps, train.train.batch, train.train.clip, train.data.tokenizer) == (50, 6, 2, "bpe:300")
    assert (train.seed, score.seed, score.model, score.name) == (7, 7, "/run", "score")
    with pytest.raises(InputError, match=r"Write train\.train\.steps"):
        load_pipeline(read_job(values), ["train.steps=3"], None)


def test_the_former_name_of_a_job_does_not_find_its_old_run(chain):
    outside = raykiln.run({"kind": "sum", "name": "outside"}, local=True)
    chain.write_text("kind: sum\njobs: {first: {base: outside}}\n")
    assert raykiln.run(chain, local=True)["first"].record.inputs[0].run == outside.id
    chain.write_text("kind: sum\njobs: {start: {}, second: {base: first}}\n")
    with pytest.raises(InputError, match="the pipeline has no job 'first'"):
        raykiln.check(chain)


@pytest.mark.faults
def test_a_pipeline_in_a_bucket_is_found_again_and_its_jobs_start_anew(chain, bucket):
    done = raykiln.run(chain, local=True, storage=bucket)
    assert actions(raykiln.run(chain, ["aside.steps=1"], local=True, storage=bucket)) == "keep keep start keep"
    assert raykiln.run(done["second"].dir, ["steps=1"], local=True).result == {"total": 6}
