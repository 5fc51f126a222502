"""A sweep ranks by a figure that means the same in every trial, or does not start."""

import json
from pathlib import Path

import pytest

from raykiln.checks.job import load_job
from raykiln.checks.resuming import DataWatch
from raykiln.checks.sweep import check_sweep, require_comparable, sweep_objective
from raykiln.driver.sweeps.trials import rank, trials_to_resume
from raykiln.errors import InputError
from raykiln.spec.overrides import with_spaces
from support.runs import make_run

LLM = {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}}
MIX = {"kind": "llm.pretrain", "data": {"mix": {"a": {"files": "stdlib:os.py"}, "b": {"files": "stdlib:re/*.py"}}}}
MESH = {"kind": "mesh.transolver", "data": {"train": "cases", "targets": ["p"]}}
SMALL, LARGE = ({"kind": "psro", "game": {"name": name}} for name in ("kuhn_poker", "bargaining"))
TOKENIZERS = "data.tokenizer=grid(bytes,bpe:2048)"


def ranked_by(job, *words):
    loaded = load_job(job, with_spaces(words))
    require_comparable(loaded.kind, loaded.job)
    return sweep_objective(loaded.kind, loaded.job)[0].metric


@pytest.mark.parametrize(
    ("job", "words", "metric"),
    [
        (LLM, ["optimizer.lr=grid(1e-3,1e-2)", "model.context=grid(32,64)"], "val/loss"),
        (LLM, [TOKENIZERS], "val/bits_per_byte"),
        (LLM, ["data.tokenizer=choice(bytes,chars)", "tune.search=optuna", "tune.trials=1"], "val/bits_per_byte"),
        (LLM, ["model.init_from=grid(owner/one,owner/two)"], "val/bits_per_byte"),
        (LLM, ["data.files=grid(a.txt,b.txt)", "data.val_files=c.txt"], "val/bits_per_byte"),
        (LLM, ["data.files=grid(a.txt,b.txt)", "data.val_files=c.txt", "data.tokenizer=bytes"], "val/loss"),
        (MIX, ["data.mix.a.weight=grid(1,3)", "tune.metric=val/loss/b"], "val/loss/b"),
        (MESH, ["data.train=grid(few,many)", "data.val=held", "data.inputs=grid([],[normals])"], "val/rel_l2"),
        (MESH, ["data.targets=grid([p],[p,u])", "tune.metric=val/rel_l2/p"], "val/rel_l2/p"),
        (SMALL, ["oracle.steps=grid(100,10000)"], "nash_conv"),
        (LARGE, ["solver=grid(nash,rrd)"], "nash_conv"),
        (LARGE, ["oracle.steps=grid(100,10000)", "tune.metric=welfare"], "welfare"),
    ],
)
def test_the_objective_is_one_that_the_tuned_keys_leave_alone(job, words, metric):
    assert ranked_by(job, *words) == metric


@pytest.mark.parametrize(
    ("job", "words", "message"),
    [
        (LLM, [TOKENIZERS, "tune.metric=val_loss"], "set tune.metric to one that does: val/bits_per_byte"),
        (LLM, [TOKENIZERS, "tune.metric=tokens_per_second"], "changes the tokens"),
        (LLM, ["data.files=grid(a.txt,b.txt)"], "tune.space.data.files: data.files changes the validation text"),
        (LLM, ["data.val_fraction=uniform(0.1,0.2)"], "changes the validation text"),
        (LLM, ["data=grid({files: a.txt},{files: b.txt})"], "tune.space.data: data.files changes"),
        (MIX, ["data.mix.a.weight=grid(1,3)"], "one that does: val/loss/a, val/loss/b"),
        (MESH, ["data.train=grid(few,many)"], "the meshes that are scored"),
        (MESH, ["data.targets=grid(p,u)"], "the fields that are scored"),
        (MESH, ["data.targets=grid(p,u)", "tune.metric=val/rel_l2/p"], "only some trials report val/rel_l2/p"),
        (MESH, ["train.loss=grid(mse,rel_l2)", "tune.metric=train/loss"], "the loss function"),
        (SMALL, ["game.name=grid(kuhn_poker,leduc_poker)"], "changes the game"),
        (LARGE, ["oracle.steps=grid(100,10000)"], "how much regret can be found"),
        (LARGE, ["oracle.lr=loguniform(1e-9,1e-2)"], "how much regret can be found"),
        (LARGE, ["regret.episodes=grid(2,2000)"], "how much regret can be found"),
    ],
)
def test_a_key_that_changes_what_is_measured_is_refused(job, words, message):
    with pytest.raises(InputError) as error:
        ranked_by(job, *words)
    assert message in str(error.value)


def test_every_shipped_sweep_is_comparable():
    for path in (Path(__file__).parents[2] / "jobs").glob("*/sweep.yaml"):
        loaded = load_job(path)
        assert ranked_by(path) == loaded.kind.objective_of(loaded.job).metric


def test_a_sweep_that_has_begun_may_finish_and_says_what_its_ranking_is_worth():
    loaded = load_job(LARGE, with_spaces(["oracle.steps=grid(100,10000)"]))
    assert "The ranking does not tell" in check_sweep(loaded.kind, loaded.job).warnings[0]


def test_trials_that_were_scored_per_token_are_ranked_per_byte_after_a_resume(tmp_path):
    loaded = load_job(LLM, with_spaces(["data.tokenizer=grid(bytes,bpe:2048,chars)"]))
    sweep, stored = make_run(tmp_path, loaded.job), []
    for number, (loss, bits) in enumerate([(2.61, 3.77), (5.9, 2.78), (2.0, None)], start=1):
        if bits:
            make_run(tmp_path, run_id=f"t{number}", result={"val_loss": loss, "val_bits_per_byte": bits})
        trial = {"number": number, "id": f"t{number}", "point": number, "settings": {}, "seed": 0}
        stored.append(trial | {"outcome": "succeeded", "objective": loss})
    sweep.store.write("trials.json", json.dumps(stored).encode())
    objective = sweep_objective(loaded.kind, loaded.job)[0]
    *kept, deleted = trials_to_resume(sweep, objective)
    assert [(each.runs, each.mean) for each in rank(kept, objective)] == [(["t2"], 2.78), (["t1"], 3.77)]
    assert deleted.outcome is None


def test_a_later_trial_may_not_read_a_file_that_was_edited(tmp_path):
    (text := tmp_path / "a.txt").write_text("before")
    job = load_job(LLM, {"data.files": str(text)}).job
    sweep = make_run(tmp_path, job)
    DataWatch(sweep, afresh=True).require_same(job)
    text.write_text("and after")
    with pytest.raises(InputError, match=f"changed since the sweep's earlier trials: {text}"):
        DataWatch(sweep, afresh=False).require_same(job)
    text.write_text("before")
    DataWatch(sweep, afresh=False).require_same(job)
