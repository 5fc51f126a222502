"""The training loop under DeepSpeed, on real processes, against a plain PyTorch loop."""

import pytest
import torch

from raykiln.engines.gradient.slices import SliceReader
from raykiln.engines.gradient.trained import read_weights
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.runs.journal import read_latest_texts, read_metrics
from raykiln.storage.store import Store
from support.bench import Bench
from support.pretraining import RATIOS, block_of, paper_rate, plain_loop, silent_task, traced_task

# The first test also pays for the fixture, which trains every case: minutes on a slow CPU.
pytestmark = pytest.mark.timeout(900)

STAGES = [0, 1, 2, 3]
GPT2 = {"model.family": "gpt2", "model.kv_heads": None, "model.bias": True}
SHORT = {"train.steps": 8, "optimizer.warmup_steps": 0}
VARIANTS = {
    "accumulated": SHORT | {"train.micro_batch": 2},
    "recomputed": SHORT | {"train.activation_checkpointing": True},
    "unclipped": SHORT | {"train.clip": 0},
    "gpt2": SHORT | GPT2,
}
# One step, taken at the top of every block's schedule.
ONE_STEP = {"train.steps": 3, "checkpoint.every": 1, "checkpoint.keep": 3, "optimizer.schedule": "wsd"}
ONE_STEP |= {"optimizer.warmup_steps": 0, "optimizer.weight_decay": 0, "optimizer.eps": 1e-15}


@pytest.fixture(scope="module")
def bench(prose, tmp_path_factory):
    """Trains every case, a group of processes at a time, as starting a group costs more than a case."""
    bench = Bench(prose, Store(tmp_path_factory.mktemp("loop")))
    saving = {"checkpoint.every": 10, "checkpoint.keep": 3, "name": "sampled"}
    cases = {"diverged-0": ({"train.zero": 0, "optimizer.lr": 1e30, "checkpoint.every": 1}, None)}
    cases["diverged-2"] = ({"optimizer.lr": 1e30, "checkpoint.every": 1}, None)
    cases["refused"] = ({"name": "refused", "checkpoint.every": 10, "checkpoint.keep": 1}, None)
    for stage in STAGES:
        zero = {"train.zero": stage}
        cases[f"2-{stage}"] = (zero | saving, None)
        cases[f"bf16-{stage}"] = (zero | {"train.precision": "bf16", "train.activation_checkpointing": True}, None)
        cases[f"overflow-{stage}"] = (zero | {"name": "overflowing", "checkpoint.every": 1}, None)
        cases[f"update-{stage}"] = (zero | ONE_STEP, None)
        cases |= {f"{name}-{stage}": (zero | changes, None) for name, changes in VARIANTS.items()}
    # As a kill during the first build of DeepSpeed's native op leaves it.
    (bench.root / "extensions/deepspeed_shm_comm").write("lock", b"")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(bench.root / "extensions"))
        bench.train(2, cases)

    # Each run is resumed twice, on another worker count and another stage each time.
    def resumed(earlier, step, stage):
        return {"train.zero": stage, **saving, "name": "quiet"}, bench.checkpoint(earlier, step)

    bench.train(3, {f"once-{stage}": resumed(f"2-{(stage + 1) % 4}", 10, stage) for stage in STAGES})
    cases = {f"twice-{stage}": resumed(f"once-{(stage + 2) % 4}", 20, stage) for stage in STAGES}
    cases["finished"] = resumed("2-3", 30, 1)
    bench.train(1, cases | {f"1-{stage}": ({"train.zero": stage}, None) for stage in STAGES})
    return bench


def test_the_reference_learns_and_is_clipped_on_some_steps_only(bench):
    losses, norms = bench.reference["losses"], bench.reference["norms"]
    assert losses[-1] < losses[0] - 0.8
    assert min(norms) < bench.job().train.clip < max(norms)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("workers", [1, 2])
def test_every_stage_and_worker_count_matches_a_plain_loop(bench, workers, stage):
    name, reference = f"{workers}-{stage}", bench.reference
    assert bench.values(name) == pytest.approx(reference["losses"], abs=1e-4)
    assert bench.values(name, "train/grad_norm") == pytest.approx(reference["norms"], rel=1e-3)
    assert bench.values(name, "val/loss")[-1] == pytest.approx(reference["val_loss"], abs=1e-4)
    expected = dict(reference["model"].named_parameters())
    torch.testing.assert_close(read_weights(bench.folder(name)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_setting_matches_a_plain_loop(bench, variant, stage):
    expected = plain_loop(bench.job(VARIANTS[variant]), bench.corpus)
    assert max(expected["norms"]) > bench.job().train.clip
    assert bench.values(f"{variant}-{stage}") == pytest.approx(expected["losses"], abs=1e-4)
    assert bench.values(f"{variant}-{stage}", "train/grad_norm") == pytest.approx(expected["norms"], rel=1e-3)


@pytest.mark.parametrize("task", [traced_task, pytest.param(silent_task, marks=pytest.mark.faults)])
def test_a_compiled_model_matches_a_plain_loop(prose, tmp_path, task):
    bench = Bench(prose, Store(tmp_path))
    bench.train(1, {"compiled": ({"train.compile": True}, None)}, task=task)
    assert bench.values("compiled") == pytest.approx(bench.reference["losses"], abs=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_bf16_follows_fp32_closely_but_not_exactly(bench, stage):
    losses = bench.values(f"bf16-{stage}")
    assert losses == pytest.approx(bench.reference["losses"], abs=0.03)
    assert losses != pytest.approx(bench.reference["losses"], abs=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_real_updates_have_each_blocks_ratio(bench, stage):
    # Adam's first update moves every element that has a gradient by exactly the rate.
    job = bench.job(ONE_STEP)
    after = SliceReader(bench.checkpoint(f"update-{stage}", 1)).weights()
    for name, before in Transformer(job.model.shape(bench.corpus.vocab), job.seed).named_parameters():
        moves = (after[name] - before.detach()).abs()
        moves = moves[moves > 0] if name == "embed_tokens.weight" else moves
        expected = RATIOS[block_of(name)] * job.optimizer.lr
        assert (moves.min().item(), moves.max().item()) == pytest.approx((expected, expected), rel=2e-3), name


@pytest.mark.parametrize("stage", STAGES)
def test_logged_rates_follow_the_stretched_schedule(bench, stage):
    for block, ratio in RATIOS.items():
        expected = [paper_rate(step, ratio, 1e-3, 2, 30) for step in range(1, 31)]
        assert bench.values(f"2-{stage}", f"lr/{block}") == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_resumes_on_other_workers_and_stages(bench, stage):
    assert bench.values(f"once-{stage}") == pytest.approx(bench.reference["losses"][10:], abs=1e-4)
    assert bench.values(f"twice-{stage}") == pytest.approx(bench.reference["losses"][20:], abs=1e-4)


def test_a_run_killed_after_its_last_checkpoint_only_writes_its_model(bench):
    assert read_metrics(bench.folder("finished").metrics) == {}
    torch.testing.assert_close(
        read_weights(bench.folder("finished")), read_weights(bench.folder("2-3")), atol=0, rtol=0
    )


def test_every_stage_writes_the_same_sample(bench):
    samples = {read_latest_texts(bench.folder(f"2-{stage}").metrics)["sample"] for stage in STAGES}
    assert [len(sample) for sample in samples] == [112]


@pytest.mark.parametrize("stage", [0, 2])
def test_divergence_names_its_step_and_saves_no_bad_weights(bench, stage):
    folder = bench.folder(f"diverged-{stage}")
    newest = folder.checkpoints.newest_whole()
    assert f"at step {newest.step + 1}" in bench.errors[f"diverged-{stage}"]
    assert all(tensor.isfinite().all() for tensor in read_weights(folder).values())


@pytest.mark.parametrize("stage", STAGES)
def test_an_update_that_deepspeed_would_skip_fails_the_run_at_its_step(bench, stage):
    assert (
        "the gradient norm is" in bench.errors[f"overflow-{stage}"] and "at step 4" in bench.errors[f"overflow-{stage}"]
    )
    assert bench.folder(f"overflow-{stage}").checkpoints.newest_whole().step == 3


def test_a_write_that_one_worker_is_refused_fails_the_run_and_keeps_the_only_checkpoint(bench):
    assert "cannot be written to: File too large" in bench.errors["refused"]
    assert bench.folder("refused").checkpoints.newest_whole().step == 10


def test_no_job_waits_on_the_lock_of_a_native_op(bench):
    assert (bench.root / "extensions").files() == {"deepspeed_shm_comm/lock": 0}
    assert bench.values("2-2")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpus_match_a_plain_loop_and_resume_a_cpu_checkpoint(bench):
    cases = {f"cuda-{stage}": ({"train.zero": stage}, bench.checkpoint("2-2", 10)) for stage in STAGES}
    bench.train(min(2, torch.cuda.device_count()), cases, device_type="cuda")
    for name in cases:
        assert bench.values(name) == pytest.approx(bench.reference["losses"][10:], abs=1e-3)
