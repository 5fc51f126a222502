import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raykiln.checks.job import load_job
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.llm.optim.blockwise import block_type, blockwise_adamw
from raykiln.kinds.llm.optim.settings import Schedule
from support.pretraining import RATIOS, block_of


def job_with(changes):
    return load_job({"kind": "llm.pretrain", "data": {"files": "x.txt"}, "model": {"width": 16}}, changes).job


@pytest.mark.parametrize(
    ("ratio", "expected"), [(1, [3e-4, 5.9474e-4, 2.3391e-4, 3e-5]), (10, [3e-4, 2.4e-3, 3.0150e-3, 3e-5])]
)
def test_the_cosine_schedule_has_the_papers_values(ratio, expected):
    schedule = job_with({"optimizer.lr": 6e-4, "train.steps": 50_000}).schedule()
    assert [schedule.rate(step, ratio) for step in (500, 4000, 30_000, 50_000)] == pytest.approx(expected, rel=1e-4)


def test_warmup_stable_decay_goes_in_thirds():
    schedule = Schedule(peak=1.0, floor=0.05, warmup_steps=10, steps=600, decay="wsd")
    expected = {5: 0.5, 60: 6, 200: 6, 300: 3.5, 400: 1, 500: 0.525, 600: 0.05}
    assert {step: schedule.rate(step, 6) for step in expected} == pytest.approx(expected)


@given(st.integers(1, 400) | st.just(50_000), st.sampled_from(["cosine", "wsd"]), st.floats(1, 200))
def test_the_default_warmup_suits_any_length(steps, decay, ratio):
    job = job_with({"train.steps": steps, "optimizer.schedule": decay, "optimizer.blockwise.emb": ratio})
    rates = [job.schedule().rate(step, ratio) for step in (1, (steps + 1) // 2, steps)]
    assert all(0 < rate <= ratio * 5e-4 * (1 + 1e-9) for rate in rates)
    assert rates[-1] == pytest.approx(5e-4 / 20)


@pytest.mark.parametrize("model", [{"family": "llama"}, {"family": "gpt2", "bias": True}])
def test_every_parameter_is_in_its_one_block_and_decays(model):
    job = job_with({"model": model})
    transformer = Transformer(job.model.shape(20))
    groups = blockwise_adamw(transformer, job.optimizer).param_groups
    found = [(id(tensor), group["name"]) for group in groups for tensor in group["params"]]
    assert sorted(found) == sorted((id(tensor), block_of(name)) for name, tensor in transformer.named_parameters())
    assert job.optimizer.ratios() == RATIOS
    assert {group["weight_decay"] for group in groups} == {0.1}


@pytest.mark.parametrize(
    ("family", "block", "module"), [("llama", "head", "lm_head"), ("gpt2", "pos", "embed_positions")]
)
def test_the_sixth_group_can_have_its_own_ratio(family, block, module):
    job = job_with({"model.family": family, f"optimizer.blockwise.{block}": 2})
    model = Transformer(job.model.shape(20))
    groups = {group["name"]: group["params"] for group in blockwise_adamw(model, job.optimizer).param_groups}
    assert job.optimizer.ratios() == RATIOS | {block: 2}
    assert torch.equal(*groups[block], getattr(model, module).weight)


def test_without_blockwise_every_block_has_the_base_rate():
    assert job_with({"optimizer.blockwise": False}).optimizer.ratios() == dict.fromkeys(RATIOS, 1)


def test_a_fused_projection_is_refused():
    with pytest.raises(ValueError, match="no block type"):
        block_type("h.0.attn.c_attn.weight")
