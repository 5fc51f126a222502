"""What `resume` and `--from` refuse, before any service starts."""

import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_document, load_job
from raykiln.checks.resuming import require_same_inputs
from raykiln.client.forks import Fork
from raykiln.cluster.environment import runtime_env, secret_values
from raykiln.runs.folder import RunFolder
from raykiln.spec.document import Document
from raykiln.storage.store import Store
from raykiln.tracking.links import without_password
from support.pretraining import tiny_job
from support.runs import make_run


@pytest.fixture
def stopped(tmp_path, prose):
    folder = make_run(tmp_path, load_job(tiny_job(prose)).job, status="stopped", run_id="abc")
    for step in (10, 20):
        (files := folder.checkpoints.folder(step, 1)).write("weights", b"%d" % step)
        folder.checkpoints.commit(step, 1, {"weights": files.digest("weights")}, {"at": step}, keep=2)
    return folder


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.width=48", r"model.width: cannot change from 40 to 48.*from the start"),
        ("data.tokenizer=bytes", r"data.tokenizer: cannot change from chars to bytes.*from the start"),
        ("train.steps=60", r"cannot change from 30 to 60.*`raykiln run \S+job.yaml train.steps=60 --from \S+abc`"),
        ("optimizer.lr=0.1", r"optimizer.lr=0.1 --from"),
    ],
)
def test_resume_shows_what_changed_and_points_to_a_fork_where_one_would_work(stopped, override, words):
    with pytest.raises(InputError, match=words):
        raykiln.resume(stopped.store.root, [override])


@pytest.mark.parametrize(
    ("overrides", "step", "words"),
    [
        (["train.batch=12"], None, "train.batch: is 12, and 6 in run abc"),
        (["model.layers=3"], None, "model.layers: is 3, and 2 in run abc"),
        (["train.steps=20", "optimizer.warmup_steps=1"], None, "make the job longer"),
        ([], 15, "one of 10, 20"),
        (["tune.space.seed=grid(1,2)"], None, "this job is a sweep"),
    ],
)
def test_a_fork_that_could_not_go_on_from_the_checkpoint_is_refused(stopped, prose, overrides, step, words):
    with pytest.raises(InputError, match=words):
        Fork.of(stopped, step, load_job(tiny_job(prose), overrides))


def test_a_fork_that_only_scores_again_needs_no_further_step(tmp_path):
    job = {"kind": "robust-rl", "env": {"name": "inventory"}, "uncertainty": {"set": "contamination"}}
    job["learner"] = {"name": "ppo", "steps": 4000}
    folder = make_run(tmp_path, load_job(job).job, status="succeeded", run_id="abc")
    (files := folder.checkpoints.folder(2, 1)).write("weights", b"2")
    folder.checkpoints.commit(2, 1, {"weights": files.digest("weights")}, {}, keep=2)
    assert Fork.of(folder, None, load_job(job, ["evaluation.perturb.demand=[9]"])).checkpoint.step == 2
    for overrides in (["learner.lr=1e-4"], ["evaluation.perturb.demand=[9]", "learner.steps=2000"]):
        with pytest.raises(InputError, match="make the job longer"):
            Fork.of(folder, None, load_job(job, overrides))


def test_a_fork_passes_over_a_damaged_checkpoint_and_outlives_its_source(stopped, prose, tmp_path):
    stopped.checkpoints.folder(20, 1).write("weights", b"xx")
    fork = Fork.of(stopped, None, load_job(tiny_job(prose), ["train.steps=99", "optimizer.blockwise=false"]))
    record = fork.copy_into(new := RunFolder(Store(tmp_path / "new")), stopped.record())
    Store(tmp_path).remove("abc")
    assert (record.forked_from.step, new.checkpoints.newest_whole().state) == (10, {"at": 10})


def test_changed_files_and_a_changed_tokenizer_are_named(stopped, prose, tmp_path):
    from raykiln.kinds.llm.hf.tokenizer import train_bpe
    from raykiln.kinds.llm.pretrain.driver import preflight

    def prepared(size, **texts):
        for path in tmp_path.glob("*.txt"):
            path.unlink()
        for name, text in texts.items():
            (tmp_path / f"{name}.txt").write_text(text + prose.read_text())
        train_bpe([prose.read_text()], size).save(str(tmp_path / "tokenizer.json"))
        changes = {"data.files": str(tmp_path / "*.txt"), "data.tokenizer": str(tmp_path / "tokenizer.json")}
        return preflight(load_job(tiny_job(prose), changes).job, 1, Store(tmp_path / "cache"))

    first = prepared(300, a="1", b="2", c="3")
    require_same_inputs(stopped, stopped.record(), first)
    with pytest.raises(
        InputError, match=r": \S+b.txt differs, \S+c.txt is gone, the tokenizer \S+ differs, \S+d.txt is new"
    ):
        require_same_inputs(
            stopped, stopped.record().but(data_fingerprint=first.fingerprint), prepared(310, a="1", b="5", d="4")
        )


def test_every_kind_of_secret_is_known_to_the_mask(tmp_path):
    (tmp_path / "token").write_text("ray-token\n")
    uri = "postgresql://me:p%40ss@db/mlflow?password=other&sslmode=require"
    env = {
        "RAY_AUTH_TOKEN_PATH": str(tmp_path / "token"),
        "AWS_SESSION_TOKEN": "aws-token",
        "RAYKILN_TRACKING_URI": uri,
    }
    assert set(secret_values([], env)) == {"ray-token", "aws-token", "p%40ss", "p@ss", "other"}
    assert without_password(uri) == "postgresql://db/mlflow?sslmode=require"


def test_a_resume_takes_no_new_secret_and_keeps_a_stored_one_off_command_lines(tmp_path, prose):
    stored = load_document(Document(tiny_job(prose)), {"env.vars.PGPASSWORD": "hunter2hunter2"}).job
    folder = make_run(tmp_path, stored, status="stopped", run_id="abc")
    with pytest.raises(InputError) as caught:
        raykiln.resume(folder.store.root, ["env.vars.HF_TOKEN=swordfish"])
    assert [problem.key for problem in caught.value.problems] == ["env.vars.HF_TOKEN"]
    with pytest.raises(InputError, match=r"env.vars.PGPASSWORD: looks like a secret"):
        raykiln.resume(folder.store.root, ["env.vars.PGPASSWORD=swordfish"])
    environment = runtime_env(stored, "code", "uri", embedded=False)
    assert "hunter2" not in str(environment.env_vars)
    assert environment.private["variables"]["PGPASSWORD"] in environment.private["hidden"]
