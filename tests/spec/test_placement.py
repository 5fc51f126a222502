import pytest

from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.spec.job import Job
from raykiln.spec.placement import Node, Placement, fits, place

LAPTOP = [Node(cpus=2)]
MIXED = [Node(4), Node(8, 4, "A100"), Node.from_ray({"CPU": 8, "GPU": 2, "accelerator_type:H100": 1})]


@pytest.mark.parametrize(
    ("resources", "nodes", "expected"),
    [
        ({"workers": 2}, LAPTOP, Placement(2)),
        ({"workers": 6}, MIXED, Placement(6, 1, 1)),
        ({"workers": 20, "gpus_per_worker": 0}, MIXED, Placement(20)),
        ({"workers": [1, 8], "gpu_type": "H100"}, MIXED, Placement(2, 1, 1, "H100")),
        ({"workers": [1, 2]}, [Node(1)], Placement(1)),
        ({"workers": [1, 2]}, [Node(16, 1, "L4")], Placement(1, 1, 1)),
    ],
)
def test_workers_take_gpus_where_there_are_any(resources, nodes, expected):
    assert place(Job(kind="any", resources=resources), nodes) == expected


@pytest.mark.parametrize(
    ("resources", "nodes", "message"),
    [
        ({"workers": 3}, LAPTOP, "resources.workers: 3 workers with 1 CPU each can never run.*2 or fewer"),
        ({"workers": 7}, MIXED, "6 GPUs on 3 nodes. Set it to 6 or fewer, or train on CPUs"),
        ({"cpus_per_worker": 9, "gpus_per_worker": 0}, MIXED, "resources.cpus_per_worker"),
        ({"gpus_per_worker": 1}, LAPTOP, "resources.gpus_per_worker"),
        ({"gpu_type": "T4"}, MIXED, "no node has T4; the cluster has only A100, H100"),
    ],
)
def test_what_can_never_fit_is_refused(resources, nodes, message):
    with pytest.raises(InputError, match=message):
        place(Job(kind="any", resources=resources), nodes)


def test_cpu_workers_leave_room_for_gpu_workers():
    assert fits([Placement(14), Placement(4, 1, 1), Placement(2, 1, 1, "H100")], MIXED)
    assert not fits([Placement(15), Placement(6, 1, 1)], MIXED)


def test_a_learner_needs_one_gpu_however_many_workers_simulate():
    def placed(**values):
        return place(load_job({"kind": "psro", "game": {"name": "kuhn_poker"}, **values}).job, [Node(8, 1, "L4")])

    learned = placed(resources={"workers": 6})
    assert str(learned) == "1 worker with 1 CPU and 1 GPU, and 5 workers with 1 CPU each"
    assert fits([learned, Placement(2)], [Node(8, 1)]) and not fits([learned, learned], [Node(16, 1)])
    assert placed(oracle={"name": "exact"}) == Placement(1)
