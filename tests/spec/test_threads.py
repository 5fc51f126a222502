import pytest

from raykiln.checks.job import load_job
from raykiln.spec.placement import Node, Placement, fits, place, requested, resized
from raykiln.spec.threads import continuing, kept_busy, on_own_machine, on_shared_nodes, runs_at_once

MIXED = [Node(64), Node(96, 8, "A100"), Node(16, 2, "H100")]


def job_with(tune=None, **resources):
    values = {"kind": "torch", "task": "raykiln.kinds.torch.spirals:build", "train": {"batch": 48}}
    return load_job(values | {"resources": resources, "tune": tune}).job


def on_machine(job, machine):
    return on_own_machine(job, place(job, [machine]), machine, runs_at_once(job))


def on_cluster(job, nodes):
    return on_shared_nodes(job, place(job, nodes), nodes)


@pytest.mark.parametrize(
    ("resources", "reserved", "threads"),
    [
        ({}, 1, 8),
        ({"workers": 3}, 1, 2),
        ({"workers": [1, 8]}, 1, 1),
        *(({"cpus_per_worker": n}, n, n) for n in (1, 3)),
    ],
)
def test_workers_split_their_machine_unless_the_job_gives_a_number(resources, reserved, threads):
    placement = on_machine(job_with(**resources), Node(8))
    assert (placement.cpus_per_worker, placement.threads) == (reserved, threads)


def test_a_job_on_all_cores_keeps_no_other_waiting():
    placement = on_machine(job_with(), Node(2))
    assert str(placement) == "1 worker with 1 CPU (2 threads)"
    assert fits([placement] * 2, [Node(2)]) and placement.bundles() == [{"CPU": 1}]
    assert resized(job_with(), placement, [Node(2)]) == [Placement(1)]


@pytest.mark.parametrize(
    ("tune", "threads"),
    [({"trials": 20}, 1), ({"trials": 2}, 4), ({"trials": 2, "seeds": 2}, 2), ({"trials": 20, "concurrency": 1}, 8)],
)
def test_trials_split_the_cores_that_they_cannot_fill(tune, threads):
    job = job_with({"space": {"optimizer.lr": "loguniform(1e-4, 1e-2)"}, **tune})
    assert on_machine(job, Node(8)).threads == threads


@pytest.mark.parametrize(
    ("resources", "threads"),
    [({"gpu_type": "A100"}, 12), ({"workers": 8}, 8), ({"cpus_per_worker": 2}, 2), ({"gpus_per_worker": 0}, 1)],
)
def test_on_a_cluster_only_a_gpu_worker_gets_its_share_of_a_node(resources, threads):
    assert on_cluster(job_with(**resources), MIXED).threads == threads


def test_a_gpu_workers_share_leaves_room_for_all_other_workers():
    alone = on_cluster(job_with(), MIXED)
    assert alone.threads == 8 and fits([*[alone] * 10, Placement(176 - 10)], MIXED)
    assert on_machine(job_with(), Node(64, 4)).threads == 16


def test_a_gpu_worker_that_waits_for_its_node_asks_for_one_cpu():
    job = job_with(gpus_per_worker=1)
    [wanted] = requested(job, [Node(4)])
    assert on_shared_nodes(job, wanted, [Node(4)]) == Placement(1, 1, 1)
    assert on_shared_nodes(job, wanted, [Node(4), Node(32, 4)]).threads == 8


@pytest.mark.parametrize("machine", [Node(8), Node(8, 1)])
def test_a_kind_that_promises_the_same_bits_on_any_workers_stays_on_one_thread(machine):
    job = load_job({"kind": "psro", "game": {"name": "kuhn_poker"}, "resources": {"workers": 2}}).job
    assert [part.threads for part in on_machine(job, machine).parts()] == [1] * (1 + int(machine.gpus))


@pytest.mark.parametrize(("elements", "threads"), [(4096, 1), (1 << 18, 8), (1 << 30, 64), (None, 64)])
def test_small_tensors_get_few_threads(elements, threads):
    assert kept_busy(on_machine(job_with(), Node(64)), elements).threads == threads
    assert kept_busy(Placement(1, 4), elements).threads == 4
    assert kept_busy(on_machine(job_with(), Node(64, 8)), elements).threads == 8


def test_a_run_on_the_same_workers_takes_no_more_threads_than_it_had():
    wide, narrow = (on_machine(job_with(), Node(cpus)) for cpus in (8, 2))
    assert continuing(wide, narrow) == continuing(narrow, wide) == narrow
    assert continuing(wide, Placement(2)) == wide
    assert continuing(Placement(1, 4), narrow).threads == 4
