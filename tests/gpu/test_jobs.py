"""What `make gpu-check` leaves out of a language model's life on a GPU."""

import pytest
import torch

import raykiln
from raykiln.kinds.llm.model.shape import Shape
from raykiln.kinds.llm.model.transformer import Transformer
from support.pretraining import tiny_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_CPU, ON_GPU = {"resources.gpus_per_worker": 0}, {"resources.gpus_per_worker": 1}
SAVING = {"checkpoint.every": 10, "checkpoint.keep": 3}


def losses(run):
    return [value for _, value in run.metrics()["train/loss"]]


def test_a_run_moves_from_a_gpu_to_the_cpu(prose):
    begun = raykiln.run(tiny_job(prose), ON_GPU | SAVING, local=True)
    back = raykiln.run(tiny_job(prose), ON_CPU, from_run=begun, from_step=10, local=True)
    assert losses(back)[-10:] == pytest.approx(losses(begun)[-10:], abs=1e-3)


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
