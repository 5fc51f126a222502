"""Spaces, the checks before a sweep, the search and the ranking, without Ray."""

import random
import statistics
from pathlib import Path

import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.checks.sweep import as_written, job_at, planned_points
from raykiln.driver.sweeps.search import point_number
from raykiln.driver.sweeps.trials import Trial, rank
from raykiln.errors import InputError
from raykiln.plugins.interface import Objective
from raykiln.spec.overrides import with_spaces
from raykiln.spec.tune import parse_axis
from support.runs import make_run

LLM = {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py", "tokenizer": "bytes"}}
LOSS = Objective("val/loss")


def sweep(*words, job=LLM):
    return load_job(job, with_spaces(words)).job


def test_draws_follow_their_distributions():
    def draws(text):
        axis, chooser = parse_axis(text, Path(), "key"), random.Random(0)
        return [axis.draw(chooser) for _ in range(2000)]

    assert statistics.median(draws("loguniform(1e-4, 1e-2)")) == pytest.approx(1e-3, rel=0.2)
    assert statistics.median(draws("uniform(-1, 3)")) == pytest.approx(1, abs=0.2)
    assert set(draws("randint(2, 5)")) == {2, 3, 4}
    assert set(map(str, draws("choice(true, bpe:512, [1, 2], null)"))) == {"True", "bpe:512", "[1, 2]", "None"}


def test_a_space_is_text_and_never_code(tmp_path):
    text = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert parse_axis(f'grid("{text}", 1+1)', Path(), "key").values == (text, "1+1")
    assert not (tmp_path / "ran").exists()
    assert with_spaces(["game.name=kuhn_poker(players=2)"]) == {"game.name": "kuhn_poker(players=2)"}


def test_each_random_draw_is_tried_at_every_grid_point_and_invalid_ones_are_redrawn():
    job = sweep(
        "optimizer.lr=loguniform(1e-4,1e-2)",
        "optimizer.blockwise=grid(true,false)",
        "model.width=randint(60,200)",
        "tune.trials=8",
    )
    points = list(planned_points(job))
    assert [point["optimizer.blockwise"] for point in points] == [True, False] * 4
    rates = [point["optimizer.lr"] for point in points]
    assert rates[::2] == rates[1::2] and len(set(rates)) == 4
    assert all(point["model.width"] % 8 == 0 for point in points)
    assert (
        point_number(job, LOSS, 7, [Trial(1, "", index, each, 0) for index, each in enumerate(points[:7])]) == points[7]
    )


def test_relative_paths_in_a_space_start_at_the_job_file_wherever_the_driver_is(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "kind: llm.pretrain\ndata: {files: a.txt}\ntune: {space: {data.files: 'grid(a.txt, b.txt)'}}"
    )
    job = load_job(load_job(tmp_path / "job.yaml").job.values()).job
    assert job_at(job, as_written(job, {"data.files": "b.txt"})).data.files == [str(tmp_path / "b.txt")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optimizer.lrr=grid(1,2)"], "tune.space.optimizer.lrr: unknown key. Did you mean lr?"),
        (["optimiser.lr=uniform(1,2)"], "unknown key. Did you mean optimizer?"),
        (["optimizer.lr=grid()"], "is empty"),
        (["optimizer.lr=uniform(2,1)"], "is reversed. Write uniform(1, 2)"),
        (["train.steps=randint(3,3)"], "is empty, as its high end is left out"),
        (["optimizer.lr=loguniform(0,1)"], "must stay above 0"),
        (["optimizer.lr=logunifrom(1,2)"], "Did you mean loguniform?"),
        (["optimizer.lr=uniform(a,b)"], "needs two finite numbers"),
        (["model.width=grid(128,130)"], "model.width=130 makes an invalid job. model.width: 130 does not divide"),
        (["model.width=choice(128,130)"], "model.width=130 makes an invalid job"),
        (["data.files=grid(stdlib:os.py,none.txt)", "data.val_files=stdlib:abc.py"], "matches no file"),
        (["seed=grid(1,2)", "tune.metric=val/los"], "does not report 'val/los'. Did you mean val/loss?"),
        ([f"{key}=grid({','.join(map(str, range(1, 34)))})" for key in ("seed", "train.steps")], "the limit is 1,000"),
        ([f"train.clip=choice({','.join(map(str, range(1001)))})"], "has 1,001 values, and the limit is 1,000"),
        (["train.clip=uniform(-1e308,1e308)"], "needs two finite numbers"),
        (["seed=grid(1,2)", "tune.concurrency=1e9"], "expected at most 1000"),
        (["data.tokenizer=grid(bytes,bpe:2048)", "tune.metric=val/loss"], "changes the tokens"),
        (["env.vars.A=grid(a,b)"], "is the same for all trials"),
        (["seed=grid(1,2,3)", "tune.trials=2"], "cannot cover the grid's 3 points"),
        (["seed=grid(1,2)", "tune.search=optuna"], "Write choice(…)"),
    ],
)
def test_a_wrong_sweep_is_refused_before_it_starts(words, message):
    with pytest.raises(InputError) as error:
        raykiln.tune(LLM, words)
    assert message in str(error.value) and not raykiln.list_runs()


def test_check_warns_only_when_asha_would_race_blockwise_against_adamw():
    def warned(*words):
        return any("Blockwise LR trails" in each for each in raykiln.check(LLM, with_spaces(words)).warnings)

    assert warned("optimizer.blockwise=grid(true,false)", "tune.scheduler=asha")
    assert not warned("optimizer.blockwise=grid(true,false)")
    assert not warned("optimizer.lr=grid(1e-3,1e-4)", "tune.scheduler=asha")


def test_optuna_beats_random_search_from_the_list_of_trials_alone():
    def late_values(search):
        job, trials = sweep("train.clip=uniform(0,10)", "model.family=choice(gpt2,llama)", f"tune.search={search}"), []
        for number in range(50):
            point = point_number(job, LOSS, number, trials)
            value = abs(point["train.clip"] - 7) + (point["model.family"] == "gpt2")
            trials.append(
                Trial(number + 1, "id", number, point, 0, *(("failed", None) if value > 6 else ("succeeded", value)))
            )
        assert point_number(job, LOSS, 49, trials[:49]) == trials[49].settings
        return statistics.median(trial.objective or 9 for trial in trials[20:])

    assert late_values("optuna") < late_values("random") / 2


@pytest.mark.parametrize(("mode", "best"), [("min", ["1", "2"]), ("max", ["4", "3"])])
def test_points_rank_by_their_mean_and_a_failed_or_stopped_one_is_never_first(mode, best):
    luck = -99 if mode == "min" else 99
    ends = [("succeeded", 2), ("succeeded", 3), ("succeeded", 1), ("succeeded", 9)]
    ends += [
        ("stopped", luck),
        ("stopped", luck),
        ("failed", None),
        ("failed", None),
        ("succeeded", luck),
        ("failed", None),
    ]
    ranking = rank(
        [Trial(index + 1, str(index + 1), index // 2, {}, 0, *end) for index, end in enumerate(ends)],
        Objective("x", mode),
    )
    assert ranking[0].runs == best
    assert [each.outcome for each in ranking[2:]] == ["partly succeeded", "stopped", "failed"]
    assert (ranking[mode == "max"].mean, ranking[mode == "max"].spread) == pytest.approx((2.5, 0.5**0.5))


def test_a_tuned_preset_sets_the_shape_but_for_what_the_user_wrote(tmp_path):
    job = sweep("model.preset=grid(llama-0.25b,gpt2-0.12b)", "model.context=128")
    stored = load_job(make_run(tmp_path, job).store.path("job.yaml")).job
    models = [job_at(stored, point).model for point in planned_points(stored)]
    assert [(each.family, each.width, each.context) for each in models] == [("llama", 1024, 128), ("gpt2", 768, 128)]


def test_a_small_space_is_tried_once():
    points = planned_points(sweep("optimizer.lr=choice(1e-3,3e-3)", "model.layers=randint(1,4)"))
    assert len(points) == len({tuple(point.values()) for point in points}) == 6
