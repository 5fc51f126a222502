import pytest

from raykiln.cluster import machine
from raykiln.spec.placement import Node


@pytest.mark.parametrize(
    ("files", "started_with", "cpus"),
    [
        ({}, 64, 8),
        ({}, 5, 5),
        ({"cpu.max": "350000 100000"}, 64, 3),
        ({"cpu.max": "max 100000"}, 64, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 64, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, 8),
    ],
)
def test_the_embedded_cluster_has_no_more_cores_than_the_process_may_use(
    tmp_path, monkeypatch, files, started_with, cpus
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "this_machine", machine.this_machine.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert machine.usable_part([Node(started_with)]).cpus == cpus
