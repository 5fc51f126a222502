import time

from raykiln.runs.journal import Progress
from raykiln.spec.placement import Placement
from raykiln.tracking.contents import describe_run
from raykiln.tracking.gauges import GAUGES, Readings, system_metrics
from support.runs import make_run


def test_ages_count_only_the_time_for_which_the_run_holds_workers(tmp_path):
    folder, now = make_run(tmp_path), time.time()
    queued = folder.record().with_attempt(queued_at=now)
    readings = Readings(folder, queued, priority=2, objective="val/loss")
    readings.read(queued, now)
    waited = readings.read(queued, now + 5000)
    assert (waited["queue_wait_seconds"], waited["step_age_seconds"], waited["checkpoint_age_seconds"]) == (5000, 0, 0)

    running = queued.with_attempt(started_at=now + 5000, placement=Placement(2)).but(status="running")
    with folder.journal(1) as journal:
        journal.log(7, {"train/loss": 2.5, "val/loss": 3, "perf/tokens_per_second": 9, "perf/mfu": 0.4})
        journal.log(7, {"perf/peak_memory_mib": 2})
        journal.set_progress(Progress(7, 10))
    readings.read(running, now + 5100)
    folder.note_mirrored(now + 5150)
    values = readings.read(running, now + 5160)
    assert values.keys() == GAUGES.keys()
    assert [round(values[f"{name}_seconds"]) for name in ("step_age", "checkpoint_age", "mirror_lag")] == [60, 160, 10]
    assert [values[name] for name in ("loss", "objective", "throughput", "memory_bytes")] == [2.5, 3, 9, 2 << 20]

    folder.checkpoints.commit(7, 1, {}, {}, keep=1)
    values = readings.read(running.but(diverged=True), now + 5200)
    assert values["checkpoint_age_seconds"] == 0 and values["diverged"] == 1


def test_a_nodes_gpus_get_the_keys_that_rays_dashboard_gives_them():
    from ray.dashboard.utils import to_google_style

    usage = to_google_style({"cpu": 5, "gpus": [{"index": 1, "utilization_gpu": 80, "memory_used": 900}]})
    assert system_metrics(usage, "a/b") == {
        "system/a_b/cpu_utilization_percentage": 5,
        "system/a_b/gpu_1_utilization_percentage": 80,
        "system/a_b/gpu_1_memory_usage_megabytes": 900,
    }


def test_a_description_shows_the_written_settings_and_keeps_them_inside_its_code_block(tmp_path):
    folder = make_run(tmp_path / "my runs", places={"seed": "job.yaml:2", "env.vars.A": "job.yaml:3"})
    text = describe_run(folder.record(), folder, {"seed": "3", "retries": "3", "env.vars.A": "```\n<img src=x>"})
    assert f"raykiln resume '{folder.store}'" in text and "seed=3" in text and "retries" not in text
    assert all(line.startswith("    ") for line in text.splitlines())
