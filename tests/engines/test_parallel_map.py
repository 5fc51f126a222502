"""The parallel map, where it needs no cluster."""

import itertools
import subprocess
import sys
from unittest import mock

from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS, preflight_map, using_ray


def test_a_stream_reads_its_items_only_as_they_are_needed():
    assert list(itertools.islice(IN_THIS_PROCESS.stream(pow, 2, itertools.count()), 4)) == [1, 2, 4, 8]


def test_a_preflight_leaves_a_notebooks_own_ray_alone_and_caps_its_tasks_on_a_cluster(monkeypatch):
    ray = mock.Mock(is_initialized=lambda: True)
    ray.cluster_resources.side_effect = [{"CPU": 6.0}, {"CPU": 1000.0}, {}]
    monkeypatch.setitem(sys.modules, "ray", ray)
    with using_ray():
        assert [preflight_map().tasks for _ in range(3)] == [6, 64, 1]
    assert preflight_map() == IN_THIS_PROCESS


def test_the_kinds_that_map_import_no_ray_until_they_are_given_a_cluster():
    script = (
        "import sys, raykiln.kinds.psro.training, raykiln.kinds.robust_rl.training;"
        "from raykiln.engines.tasks.parallel_map import preflight_map;"
        "print(preflight_map()(pow, 2, [3, 4]), 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[8, 16] False\n"
