"""Whole jobs on a GPU, each held to the same job on the CPU."""

import numpy as np
import pytest
import torch

import raykiln
from raykiln.kinds.llm.model.shape import Shape
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.mesh.data.synth import ellipsoid_flow, sphere
from support.pretraining import tiny_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_CPU, ON_GPU = {"resources.gpus_per_worker": 0}, {"resources.gpus_per_worker": 1}
SAVING = {"checkpoint.every": 10, "checkpoint.keep": 3}


def losses(run):
    return [value for _, value in run.metrics()["train/loss"]]


def mesh_job(folder):
    """Arrays, which a machine without VTK reads too."""
    for number, axes in enumerate(np.random.default_rng(0).uniform(0.5, 1.5, (8, 3))):
        points, normals, cp = ellipsoid_flow(sphere(300)[0], axes)
        np.savez(folder / f"{'val' if number < 2 else 'train'}-{number}.npz", points=points, normals=normals, cp=cp)
    data = {"train": f"{folder}/train-*.npz", "val": f"{folder}/val-*.npz", "inputs": ["normals"], "targets": ["cp"]}
    return {
        "kind": "mesh.transolver",
        "data": data,
        "model": {"width": 32, "layers": 3, "slices": 8},
        "train": {"steps": 20, "batch": 2, "precision": "fp32"},
    }


@pytest.fixture(scope="module", params=["llm", "mesh"])
def job(request, prose, tmp_path_factory):
    return tiny_job(prose) if request.param == "llm" else mesh_job(tmp_path_factory.mktemp("meshes"))


@pytest.fixture(scope="module")
def on_cpu(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYKILN_HOME", str(folder))
        return raykiln.run(job, ON_CPU | SAVING, local=True)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"train.zero": 0}, 1e-3),
        ({"train.zero": 1, "train.micro_batch": 1}, 1e-3),
        ({"train.zero": 2, "train.activation_checkpointing": True}, 1e-3),
        ({"train.zero": 2, "train.offload": True}, 1e-3),
        ({"train.zero": 3}, 1e-3),
        ({"train.zero": 3, "train.offload": True}, 1e-3),
        ({"train.precision": "bf16"}, 3e-2),
        ({"train.compile": True}, 1e-3),
        ({"train.compile": True, "train.precision": "bf16"}, 3e-2),
    ],
    ids=str,
)
def test_a_gpu_gives_the_losses_of_the_cpu(job, on_cpu, changes, tolerance):
    if changes.get("train.zero") == 3 and job["kind"] == "mesh.transolver":
        pytest.skip("meshes take ZeRO 0 to 2")
    run = raykiln.run(job, ON_GPU | changes, local=True)
    assert "Training on cuda" in run.logs()
    assert losses(run) == pytest.approx(losses(on_cpu), abs=tolerance)


def test_a_run_moves_from_the_cpu_to_a_gpu_and_back(job, on_cpu):
    on_gpu = raykiln.run(job, ON_GPU | SAVING, from_run=on_cpu, from_step=10, local=True)
    assert losses(on_gpu)[-10:] == pytest.approx(losses(on_cpu)[-10:], abs=1e-3)
    begun = raykiln.run(job, ON_GPU | SAVING, local=True)
    back = raykiln.run(job, ON_CPU, from_run=begun, from_step=10, local=True)
    assert losses(back)[-10:] == pytest.approx(losses(on_cpu)[-10:], abs=1e-3)


def test_a_model_too_large_for_the_gpu_gets_advice(prose):
    huge = {"model.width": 4096, "model.ffn": 16_384, "model.context": 512, "train.batch": 4096}
    with pytest.raises(raykiln.RunFailed, match=r"ran out of memory.*micro_batch"):
        raykiln.run(tiny_job(prose), ON_GPU | huge | {"train.micro_batch": 4096}, local=True)


def test_ray_gives_a_worker_its_gpu_and_a_kill_leaves_the_curve(cluster, prose):
    job = cluster.job("on-gpu", **tiny_job(prose))
    verified = cluster.json("verify", job)
    assert verified["passed"]
    assert cluster("logs", verified["broken"]["id"]).stdout.count("Training on cuda:0") == 2


def test_grouped_heads_in_fp32_never_hold_the_attention_matrix():
    tokens, heads = 4096, 8
    model = Transformer(Shape("llama", 64, 1, heads, 2, 256, 64, tokens)).cuda()
    ids = torch.randint(64, (1, tokens), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(ids, ids).backward()
    assert torch.cuda.max_memory_allocated() - before < 4 * heads * tokens**2 / 2
