"""Adam-mini, Muon, offload and sharpness under DeepSpeed, on real processes, against textbook versions."""

import functools

import pytest
import torch

from raykiln.engines.gradient.trained import read_weights
from raykiln.runs.journal import read_metrics
from raykiln.storage.store import Store
from support.bench import Bench
from support.pretraining import paper_rate, plain_loop

# The first test also pays for the fixture, which trains every case: minutes on a slow CPU.
pytestmark = pytest.mark.timeout(900)

STAGES = [0, 1, 2, 3]
SHORT = {"train.steps": 12, "optimizer.warmup_steps": 1, "checkpoint.every": 4, "checkpoint.keep": 3}
OPTIMIZERS = {
    "adamw": SHORT,
    "adam-mini": SHORT | {"optimizer.name": "adam-mini"},
    "muon": SHORT | {"optimizer.name": "muon", "optimizer.blockwise": {"emb": 3, "qk": 2, "ffn": 4}},
}
NEW = ["adam-mini", "muon"]
BIASED = {"model.family": "gpt2", "model.kv_heads": None, "model.bias": True}
AUTO = SHORT | {"optimizer.blockwise": "auto"}


@pytest.fixture(scope="module")
def bench(prose, tmp_path_factory):
    bench = Bench(prose, Store(tmp_path_factory.mktemp("optimizers")))
    bench.expected = functools.cache(
        lambda name, biased=False: plain_loop(bench.job(OPTIMIZERS[name] | (BIASED if biased else {})), bench.corpus)
    )

    def fresh(workers, stages):
        return {
            f"{name}-{workers}-{stage}": (OPTIMIZERS[name] | {"train.zero": stage}, None)
            for name in NEW
            for stage in stages
        }

    def resumed(label, earlier, step):
        return {
            f"{name}-{label}-{stage}": (
                OPTIMIZERS[name] | {"train.zero": stage},
                bench.checkpoint(f"{name}-{earlier}-{(stage + 1) % 4}", step),
            )
            for name in NEW
            for stage in STAGES
        }

    cases = fresh(2, STAGES) | {"adamw-2-2": (SHORT, None), "auto": (AUTO, None)}
    for name, changes in OPTIMIZERS.items():
        cases |= {
            f"{name}-offload-{stage}": (
                changes | {"train.zero": stage, "train.offload": True, "train.micro_batch": 2},
                None,
            )
            for stage in (1, 2, 3)
        }
    for stage in (2, 3):
        cases |= {f"{name}-biased-{stage}": (OPTIMIZERS[name] | BIASED | {"train.zero": stage}, None) for name in NEW}
        cases[f"watched-{stage}"] = (SHORT | {"train.zero": stage, "train.sharpness_every": 6}, None)
    bench.train(2, cases)
    bench.train(3, fresh(3, (1, 3)) | resumed("once", 2, 4))
    cases = fresh(1, (0, 2)) | resumed("twice", "once", 8) | {"auto-resumed": (AUTO, bench.checkpoint("auto", 4))}
    cases["watched-alone"] = (SHORT | {"train.sharpness_every": 6}, None)
    cases["offload-resumed"] = (
        OPTIMIZERS["muon"] | {"train.zero": 3, "train.offload": True},
        bench.checkpoint("muon-offload-2", 4),
    )
    bench.train(1, cases)
    return bench


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("layout", ["1-0", "1-2", "2-0", "2-1", "2-2", "2-3", "3-1", "3-3"])
def test_every_stage_and_worker_count_matches_the_textbook_with_clipping_on(bench, name, layout):
    expected = bench.expected(name)
    assert max(expected["norms"]) > bench.job().train.clip and expected["losses"][-1] < expected["losses"][0] - 0.2
    assert bench.values(f"{name}-{layout}") == pytest.approx(expected["losses"], abs=1e-4)
    weights = dict(expected["model"].named_parameters())
    torch.testing.assert_close(read_weights(bench.folder(f"{name}-{layout}")), weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("stage", [2, 3])
def test_biases_and_tied_embeddings_match_the_textbook(bench, name, stage):
    assert bench.values(f"{name}-biased-{stage}") == pytest.approx(bench.expected(name, True)["losses"], abs=1e-4)


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_resumes_twice_on_other_workers_and_stages(bench, name, stage):
    losses = bench.expected(name)["losses"]
    assert bench.values(f"{name}-once-{stage}") == pytest.approx(losses[4:], abs=1e-4)
    assert bench.values(f"{name}-twice-{stage}") == pytest.approx(losses[8:], abs=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_offload_changes_no_loss(bench, name, stage):
    assert bench.values(f"{name}-offload-{stage}") == pytest.approx(bench.expected(name)["losses"], abs=1e-4)


def test_an_offloaded_run_resumes(bench):
    assert bench.values("offload-resumed") == pytest.approx(bench.expected("muon")["losses"][4:], abs=1e-4)


def test_adam_mini_saves_about_half_of_adamws_state(bench):
    weights = 4 * bench.job().model.shape(bench.corpus.vocab).parameters()
    adamw, mini = (sum(bench.checkpoint(f"{name}-2-2", 12).store.files().values()) for name in ("adamw", "adam-mini"))
    assert 0.5 < (mini - weights) / (adamw - weights) < 0.53


def test_sharpness_leaves_the_curve_alone_and_is_the_same_on_any_layout(bench):
    assert bench.values("watched-2") == bench.values("adamw-2-2")
    for name in ("watched-3", "watched-alone"):
        for block in ("emb", "qk", "ffn", "vo", "norm"):
            assert len(values := bench.values(name, f"sharpness/{block}")) == 2
            assert values == pytest.approx(bench.values("watched-2", f"sharpness/{block}"), rel=0.02)
    assert bench.folder("watched-2").artifacts.read("pictures/sharpness/step-0000012.png").startswith(b"\x89PNG")


def test_measured_ratios_set_the_rates_and_survive_a_resume(bench):
    metrics = read_metrics(bench.folder("auto").metrics)
    sharpness = {
        name.partition("/")[2]: points[0][1] for name, points in metrics.items() if name.startswith("sharpness/")
    }
    assert len(sharpness) == 5 and max(sharpness.values()) > 4 * min(sharpness.values())
    for block, value in sharpness.items():
        ratio = round(min(10, (max(sharpness.values()) / value) ** 0.5), 1)
        rates = [paper_rate(step, ratio, 1e-3, 1, 12) for step in range(1, 13)]
        assert bench.values("auto", f"lr/{block}") == pytest.approx(rates)
        assert bench.values("auto-resumed", f"lr/{block}") == pytest.approx(rates[4:])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("offload", [False, True])
def test_gpus_match_the_textbook(bench, offload):
    layouts = [(name, stage) for name in OPTIMIZERS for stage in (2, 3)]
    cases = {
        f"cuda-{offload}-{name}-{stage}": (OPTIMIZERS[name] | {"train.zero": stage, "train.offload": offload}, None)
        for name, stage in layouts
    }
    bench.train(min(2, torch.cuda.device_count()), cases, device_type="cuda")
    for case, (name, _) in zip(cases, layouts, strict=True):
        assert bench.values(case) == pytest.approx(bench.expected(name)["losses"], abs=1e-3)
