"""What `auto` chooses for the ZeRO stage and the micro-batch, and what the plan says of memory."""

import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.client.target import Target
from raykiln.kinds.llm.memory import Device, estimate, fit
from raykiln.kinds.llm.pretrain.plan import check
from raykiln.spec.placement import Placement

H100, A10 = Device(True, 79 << 30, bf16=True), Device(True, 22 << 30, bf16=True)
JOB = {"kind": "llm.pretrain", "data": {"files": "stdlib:a*.py", "tokenizer": "bytes"}, "train": {"batch": 4096}}
SIZES = {
    "1b": {"model.preset": "llama-1.1b"},
    "7b": {"model.layers": 32, "model.heads": 32, "model.width": 4096, "model.ffn": 11008, "model.context": 1024},
    "69b": {"model.layers": 80, "model.heads": 64, "model.kv_heads": 8, "model.width": 8192, "model.ffn": 28672},
}


def fitted(size, workers, device, changes=None):
    job = load_job(JOB, SIZES[size] | (changes or {})).job
    return fit(job.workload(), job.model.shape(32_000), workers, device)


@pytest.mark.parametrize(
    ("size", "workers", "device", "stage"),
    [("1b", 1, H100, 0), ("1b", 8, H100, 0), ("1b", 8, A10, 3), ("7b", 8, H100, 3), ("1b", 1, A10, 0)],
)
def test_the_stage_is_the_lowest_with_room_for_a_busy_micro_batch(size, workers, device, stage):
    assert fitted(size, workers, device).layout.stage == stage


def test_the_stage_rises_step_by_step_as_the_card_shrinks():
    stages = [fitted("1b", 8, Device(True, gib << 30, bf16=True)).layout.stage for gib in range(79, 19, -1)]
    assert stages == sorted(stages) and set(stages) == {0, 1, 2, 3}


def test_the_micro_batch_grows_with_the_card_and_leaves_a_margin():
    found = [fitted("1b", 8, Device(True, gib << 30, bf16=True)) for gib in (40, 79, 140)]
    assert found[0].micro_batch < found[1].micro_batch < found[2].micro_batch
    assert found[1].micro_batch * 1024 > 8192
    assert all(0.6 < each.device_bytes / (gib << 30) <= 0.75 for each, gib in zip(found, (40, 79, 140), strict=True))


def test_what_the_job_sets_stays():
    found = fitted("7b", 8, H100, {"train.zero": 1, "train.micro_batch": 64})
    assert (found.layout.stage, found.micro_batch) == (1, 64)


@pytest.mark.parametrize("changes", [{"train.offload": True}, {"optimizer.name": "muon"}])
def test_offload_and_muon_get_a_sharded_optimiser(changes):
    assert fitted("1b", 8, H100, changes).layout.stage == 1


def test_under_stage_3_both_memories_fall_with_the_worker_count():
    changes = {"train.activation_checkpointing": True, "train.micro_batch": 1}
    few, many = fitted("69b", 32, H100, changes), fitted("69b", 256, H100, changes)
    assert many.device_bytes < few.device_bytes / 3 and many.host_bytes < few.host_bytes / 3


def test_measuring_sharpness_counts_its_whole_copy_of_the_model():
    plain = fitted("7b", 8, H100)
    job = load_job(JOB, SIZES["7b"] | {"train.sharpness_every": 10}).job
    probing = estimate(job.workload(), job.model.shape(32_000), plain.layout, plain.micro_batch, H100)
    assert probing.host_bytes > plain.host_bytes + 8 * plain.layout.parameters


def test_a_micro_batch_that_takes_less_than_measuring_sharpness_is_kept():
    found = fitted("1b", 1, Device(True, 32 << 30, bf16=True), {"train.sharpness_every": 10})
    assert found.device_bytes > 24 << 30 and found.micro_batch > 1


def test_the_plan_is_for_gpus_where_only_the_cluster_has_them(monkeypatch):
    monkeypatch.setattr(Target, "place", lambda *_: Placement(8, gpus_per_worker=1))
    assert "assumed_gpu_mib" in raykiln.check(JOB, deep=True).plan


def test_the_plan_is_for_the_jobs_gpu_type():
    small, large = (
        check(load_job(JOB, SIZES["1b"] | {"resources.gpu_type": name}).job, 8).facts for name in ("A10G", "H100")
    )
    assert (small["assumed_gpu_mib"], large["assumed_gpu_mib"]) == (22 << 10, 79 << 10)
    assert small["zero_stage"] > large["zero_stage"] and small["memory_per_worker_mib"] < 22 << 10
