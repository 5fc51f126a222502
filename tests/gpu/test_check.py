"""`make gpu-check` on the CPU: all of it once, and then that each sort of check can fail."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest

import raykiln
from gpu_check import bundle, checks, jobs, plan
from gpu_check.report import Report
from raykiln.engines.gradient import loop
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.kinds.mesh.model.transolver import Transolver

ON_CPU = plan.Setup("cpu", backend="aot_eager")


def make_check(folder, *words, **variables):
    """How it ended, and its JSON."""
    arguments = " ".join([*words, f"--out {folder / 'out.json'}"])
    command = ["make", "-C", bundle.ROOT, "gpu-check", f"CHECK_PYTHON={sys.executable}", f"ARGS={arguments}"]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    return ended, json.loads((folder / "out.json").read_text())


def parts_of(stages):
    return [part for stage in stages for parts in stage.lanes.values() for part in parts]


@pytest.mark.timeout(500)
@pytest.mark.faults
def test_every_part_that_a_gpu_runs_passes_on_the_cpu(tmp_path):
    ended, found = make_check(tmp_path, "--cpu", "--backend aot_eager")
    assert ended.returncode == 0 and found["passed"], ended.stdout + ended.stderr
    assert set(found["parts"]) == {"machine", *(part.name for part in parts_of(plan.stages(plan.Setup("cuda"))))}
    for stage in range(4):
        assert any(f"ZeRO-{stage}" in each["figures"].get("how", "") for each in found["parts"].values())
    assert all(found["speeds"][f"llm, {name}"]["mfu"] > 0 for name in ("Raykiln", "eager transformers"))
    verdicts = [each["verdict"] for name, each in found["targets"].items() if "memory" not in name]
    assert verdicts == ["not judged on a CPU"] * 4


def test_a_failed_check_fails_the_command(tmp_path):
    ended, found = make_check(tmp_path, "--cpu", "--backend none-such", "--only 'llm: compiled, bf16'")
    assert ended.returncode and found["finished"] and not found["passed"]
    assert "These failed: llm: compiled, bf16." in ended.stdout
    assert "none-such" in found["parts"]["llm: compiled, bf16"]["error"]


def test_with_no_gpu_it_says_so_and_does_not_pass(tmp_path):
    ended, found = make_check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert ended.returncode and "finds no GPU" in ended.stderr and "--cpu" in ended.stderr
    assert not found["passed"] and list(found["parts"]) == ["machine"]


def test_on_a_gpu_nothing_runs_beside_a_timed_part_and_all_ends_within_eight_minutes():
    stages = plan.stages(plan.Setup("cuda"))
    timed = [stage for stage in stages for part in parts_of([stage]) if part.function.endswith((":llama", ":mesh"))]
    assert len(timed) == 7 and all(len(stage.lanes) == 1 for stage in timed)
    assert max(stage.ends_by for stage in stages) <= 8 * 60 - 15


def test_a_part_that_is_asked_for_brings_those_that_prepare_it():
    def of_the_peer(only):
        names = [part.name for part in parts_of(plan.stages(plan.Setup("cuda"), only))]
        return [name.split()[2] for name in names if name.endswith("transformers")]

    assert of_the_peer("compiled") == ["sizing", "compiling", "compiled"]
    assert (of_the_peer("eager"), of_the_peer("mesh")) == (["sizing", "eager"], [])


def test_the_gpus_llama_has_a_billion_parameters_and_leaves_its_layout_to_the_defaults():
    job = jobs.llama("cuda")
    assert 1e9 < raykiln.check(job).plan["parameters"] < 1.2e9
    assert set(job["train"]) == {"steps", "batch"}


@pytest.fixture(scope="module")
def home_with_a_reference(tmp_path_factory):
    with mock.patch.dict(os.environ, RAYKILN_HOME=(home := str(tmp_path_factory.mktemp("check")))):
        checks.reference(ON_CPU, "llm")
    return home


class TestACheckFails:
    @pytest.fixture(autouse=True)
    def beside_the_reference(self, private_home, home_with_a_reference, monkeypatch):
        monkeypatch.setenv("RAYKILN_HOME", home_with_a_reference)

    def test_on_a_gradient_of_the_wrong_scale(self, monkeypatch):
        accumulate = ZeroEngine.accumulate
        monkeypatch.setattr(ZeroEngine, "accumulate", lambda engine, loss: accumulate(engine, 1.01 * loss))
        with pytest.raises(AssertionError, match=r"train/\w+ is .* on the CPU"):
            checks.losses(ON_CPU, "llm", {})

    @pytest.mark.parametrize("check", [checks.resume, checks.fork])
    def test_on_an_optimiser_that_starts_afresh(self, monkeypatch, check):
        monkeypatch.setattr(loop, "load_optimizer", mock.Mock())
        with pytest.raises(AssertionError, match="train/loss is"):
            check(ON_CPU, "llm")

    def test_on_a_run_that_was_not_compiled(self, monkeypatch):
        monkeypatch.setattr(ZeroEngine, "compile", mock.Mock())
        with pytest.raises(AssertionError, match="compiled nothing"):
            checks.losses(ON_CPU, "llm", {"train.compile": True})

    def test_on_bf16_that_was_fp32(self, monkeypatch):
        monkeypatch.setattr(loop, "settle_precision", mock.Mock(return_value="fp32"))
        with pytest.raises(AssertionError, match="did not compute in bf16"):
            checks.losses(ON_CPU, "llm", {"train.precision": "bf16"})

    def test_on_a_run_that_took_the_cpu_for_want_of_a_gpu(self):
        with pytest.raises(AssertionError, match="did not train on cuda"):
            jobs.how_it_trained(raykiln.open_run("llm"), "cuda")

    def test_on_a_mesh_kernel_with_one_wrong_gradient(self, monkeypatch):
        forward = Transolver.forward

        def spoilt(model, *given, **how):
            return forward(model, *given, **how) + (model.offset - model.offset.detach()).sum()

        monkeypatch.setattr(Transolver, "forward", spoilt)
        with pytest.raises(AssertionError, match="the gradient of offset is off"):
            checks.mesh_kernel(ON_CPU)


@pytest.mark.parametrize(
    ("card", "given", "peak", "source", "mfu"),
    [
        ("NVIDIA H100 80GB HBM3", None, 989, "data sheet's", "missed"),
        ("NVIDIA H100 PCIe", None, 756, "data sheet's", "met"),
        ("NVIDIA RTX A4000", None, 800, "matrix product", "met"),
        ("NVIDIA H200", 1000.0, 1000, "as given", "missed"),
    ],
)
def test_the_targets_are_judged_against_the_peak_that_is_named(tmp_path, capsys, card, given, peak, source, mfu):
    """With made-up figures."""
    ours = {"step_seconds": 2.0, "flops": 8e14, "tokens": 1000, "product_tflops": 800.0}
    made_up = {
        "machine": {"gpu": card},
        "speed: llm, compiled transformers": {"step_seconds": 2.4},
        "speed: llm, Raykiln": ours | {"planned_mib": 130, "peak_mib": 100.0},
        "speed: mesh of width 64, Raykiln": {"step_seconds": 1.0},
        "speed: mesh of width 64, direct": {"step_seconds": 1.4},
    }
    report = Report(tmp_path / "out.json", True, given)
    for name, figures in made_up.items():
        report.add(name, {"passed": True, "seconds": 1, "figures": figures})
        so_far = json.loads((tmp_path / "out.json").read_text())
        assert name in so_far["parts"] and not so_far["passed"]
    report.finish()
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["peak"]["tflops"] == peak and source in found["peak"]["source"] and source in capsys.readouterr().out
    assert [each["value"] for each in found["targets"].values()] == pytest.approx([400 / peak, 1.2, 1.3, 1.4, None])
    assert [each["verdict"] for each in found["targets"].values()] == [mfu, "met", "missed", "missed", "not measured"]
    assert found["passed"] and found["speeds"]["llm, Raykiln"]["tokens_per_second"] == 500
