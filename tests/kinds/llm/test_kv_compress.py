"""`llm.kv-compress` as a user meets it, on a tiny random model."""

import json
import random

import pandas
import pytest
import torch

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.kinds.llm.kv_compress.calibration import unrotated_states
from raykiln.kinds.llm.kv_compress.codec import Predictor
from raykiln.kinds.llm.kv_compress.preflight import preflight
from raykiln.kinds.llm.kv_compress.scoring import score_window, summary
from raykiln.kinds.llm.toy import write_tiny_base
from raykiln.sdk import Store

SIZES = {"recent_tokens": 8, "window_tokens": 40, "calibration_tokens": 400, "eval_tokens": 80}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Only the held-out text has capitals."""
    folder, draw = tmp_path_factory.mktemp("kv"), random.Random(0)
    for name, letters in {"train": "abcdefgh ", "val": "abcdABCD "}.items():
        (folder / f"{name}.txt").write_text("".join(draw.choices(letters, k=3000)))
    base = write_tiny_base(folder / "base", num_hidden_layers=3, initializer_range=0.3)
    data = {"files": [str(folder / "*.txt")], "val_files": [str(folder / "val.txt")]}
    (folder / "job.yaml").write_text(json.dumps({"kind": "llm.kv-compress", "base": base, "data": data, **SIZES}))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def run(job):
    return raykiln.run(job, storage=job.parent / "runs", local=True).raise_if_failed()


@pytest.fixture(scope="module")
def model(run):
    return raykiln.load_model(run)


def prepared(job, *overrides):
    return preflight(load_job(job, list(overrides)).job, 1, Store(job.parent / "cache"))


def test_the_baselines_have_their_own_bits_and_the_exact_one_the_models_perplexity(job, run, model):
    result, baselines = run.result, run.result["baselines"]
    bits = {"exact": 16, "quantizer": 11 / 3, "mean_subtracted": 11 / 3, "quantizer_one_more_bit": 13 / 3}
    assert {name: each["bits_per_value"] for name, each in baselines.items()} == pytest.approx(bits)
    assert baselines["exact"]["kl"] == 0 < baselines["quantizer_one_more_bit"]["kl"] < baselines["quantizer"]["kl"]

    ids = torch.tensor(prepared(job).data.held_out)
    loss = model.network(ids, labels=ids.masked_fill(torch.arange(40) <= 8, -100)).loss
    assert baselines["exact"]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert result["predictor_bytes"] == 2 * (7 * 16 * 16 + 6 * 16)
    assert result["cache_bytes_16_bit"] == 2 * 512 * 6 * 16
    assert not list(job.parent.glob("runs/*/states"))


def test_the_baseline_subtracts_each_channels_mean(job, run, model):
    data, layout = prepared(job).data, model.compression.layout
    streams = zip(
        *(unrotated_states(model.network, layout, torch.tensor(each), 4) for each in data.calibration), strict=True
    )
    means = [Predictor.constant(torch.cat(each).bfloat16().float().mean(dim=0)) for each in streams]
    scheme = {"means": model.compression.scheme_with(means, 2)}
    kl = summary([score_window(model.network, scheme, torch.tensor(each)) for each in data.held_out], "means")["kl"]
    baselines = run.result["baselines"]
    assert baselines["mean_subtracted"]["kl"] == pytest.approx(kl, rel=0.02)
    assert baselines["quantizer"]["kl"] != pytest.approx(kl, rel=0.02)


def test_the_defaults_suit_a_short_context_and_a_short_text(tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=400)))
    base = write_tiny_base(tmp_path / "base", max_position_embeddings=64, head_dim=6)
    run = raykiln.run({"kind": "llm.kv-compress", "base": base, "data": {"files": str(text)}}, local=True)
    assert (run.record.plan["recent_tokens"], run.result["kl"] > 0) == (16, True)
    assert any("groups of 4" in each for each in run.record.warnings)


def test_eval_on_the_held_out_file_gives_the_runs_scores(job, run, model):
    scores = raykiln.evaluate(model, job.parent / "val.txt")
    assert (scores["kl"], scores["perplexity"]) == pytest.approx((run.result["kl"], run.result["perplexity"]))
    assert raykiln.evaluate(model, job.parent / "val.txt", window_tokens=100, eval_tokens=100)["tokens"] == 100 - 9


def test_predict_generates_through_the_compressed_cache(model):
    prompt = "abc def gha bcd"
    ids, prompts = torch.tensor([model.coder.encode(prompt)]), pandas.DataFrame({"prompt": [prompt]})
    expected = [
        model.coder.decode(model.network.generate(ids, cache=cache, max_new_tokens=20)[0, len(prompt) :])
        for cache in (model.cache(), None)
    ]
    answers = [raykiln.predict(model, prompts, max_tokens=20, exact=exact)["prediction"][0] for exact in (False, True)]
    assert answers == expected and answers[0] != answers[1]


def test_what_the_model_cannot_take_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="has 600 tokens, and the model reads 512"):
        model.generate("a" * 600)
    (tmp_path / "short.txt").write_text("abc")
    with pytest.raises(InputError, match="has 3 tokens"):
        raykiln.evaluate(model, tmp_path / "short.txt")


def test_a_copy_of_the_held_out_text_is_not_calibrated_on(job, model, tmp_path):
    train, val = ((job.parent / name).read_text() for name in ("train.txt", "val.txt"))
    (tmp_path / "both.txt").write_text(f"{train} {val}")
    data = prepared(job, f"data.files={tmp_path}/both.txt", "calibration_tokens=6000").data
    assert model.coder.decode(data.calibration.flatten()).islower()
    assert all(model.coder.decode(window) in val for window in data.held_out)


def test_the_seed_moves_the_calibration_and_not_the_scored_text(job):
    first, second = (prepared(job, f"seed={seed}").data for seed in (0, 1))
    assert (first.calibration != second.calibration).any() and (first.held_out == second.held_out).all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("bits=2.3", "steps of 0.5. Try 2.5"),
        ("window_tokens=20", "Set window_tokens to 24 or more"),
        ("window_tokens=600", "the model reads 512 tokens"),
        ("data.val_fraction=0.5", "does not apply beside data.val_files"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_the_fix(job, override, message):
    with pytest.raises(InputError, match=message):
        prepared(job, override)


def test_too_little_text_is_refused_or_warned_of(job, tmp_path):
    (tmp_path / "short.txt").write_text("Ten tokens")
    with pytest.raises(InputError, match="leaves 10 tokens to score"):
        prepared(job, f"data.val_files={tmp_path}/short.txt")
    with pytest.raises(InputError, match="leaves 10 tokens to calibrate on"):
        prepared(job, f"data.files={tmp_path}/short.txt")
    assert "Raise calibration_tokens to 8,192" in prepared(job, "calibration_tokens=40").plan.warnings[0]
