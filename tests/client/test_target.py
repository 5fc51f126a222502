import socket

import pytest

from raykiln import InputError
from raykiln.client.startup_status import current_state
from raykiln.client.target import Target
from raykiln.cluster.jobs_client import ClusterNode, JobsClient
from raykiln.cluster.machine import gpu_type
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import default_storage
from raykiln.services.embedded import Embedded
from raykiln.services.processes import free_ports
from raykiln.spec.job import Job
from raykiln.spec.placement import Node
from raykiln.storage.store import Store, open_store
from support.runs import make_run


@pytest.fixture
def remote_nodes(monkeypatch):
    """Stands in for the node list of a cluster on other machines. Nothing is contacted."""
    nodes = [ClusterNode(Node(4), "192.0.2.7", in_group=False)]
    monkeypatch.setattr(JobsClient, "nodes", lambda self: nodes)
    return nodes


def test_a_remote_cluster_refuses_what_only_this_machine_reaches(remote_nodes, tmp_path):
    with pytest.raises(InputError, match=r"(?s)--storage.*MLFLOW_TRACKING_URI"):
        Target("http://127.0.0.1:1", None).require_reach(default_storage())
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        Target("http://127.0.0.1:1", "http://localhost:5000").require_reach(Store(tmp_path))
    Target("http://127.0.0.1:1", "http://mlflow.invalid").require_reach(Store(tmp_path))


def test_only_the_head_needs_mlflow_and_every_node_needs_the_s3_server(remote_nodes, tmp_path, monkeypatch):
    remote_nodes[0] = ClusterNode(Node(4), "192.0.2.7", in_group=False, is_worker=True)
    (target := Target("http://127.0.0.1:1", None)).require_reach(Store(tmp_path))
    with pytest.raises(InputError, match="--nodes-s3-endpoint"):
        target.require_reach(open_store("s3://bucket"))
    monkeypatch.setenv("RAYKILN_NODES_S3_ENDPOINT", "http://s3.invalid")
    target.require_reach(open_store("s3://bucket"))


def test_a_cluster_that_may_scale_up_is_not_judged_by_its_present_size(remote_nodes):
    job, target = Job(kind="any", resources={"workers": 8}), Target("http://127.0.0.1:1", None)
    with pytest.raises(InputError, match="can never run"):
        target.place(job)
    remote_nodes[0] = ClusterNode(Node(4), "192.0.2.7", in_group=True)
    assert target.place(job).workers == 8


def test_a_remembered_port_is_kept_unless_it_is_taken():
    remembered = free_ports({"a": 0, "b": 0})
    with socket.create_server(("127.0.0.1", remembered["a"])):
        ports = free_ports(remembered)
    assert ports["b"] == remembered["b"]
    assert ports["a"] not in remembered.values()


@pytest.mark.parametrize(
    "product",
    ["Tesla T4", "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA RTX A6000", "NVIDIA GeForce RTX 4090"],
)
def test_a_gpu_gets_the_type_that_ray_gives_it(product):
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    assert gpu_type(product) == NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(product)


@pytest.mark.parametrize(("head_lives", "status"), [(True, "queued"), (False, "failed")])
def test_a_head_that_does_not_answer_fails_a_starting_run_only_if_it_is_dead(tmp_path, monkeypatch, head_lives, status):
    folder = make_run(tmp_path)
    folder.leases.claim(1)
    monkeypatch.setattr(Embedded, "ray_address", folder.record().submission.address)
    monkeypatch.setattr(Embedded, "running", lambda self, name: head_lives)
    assert current_state(folder).status == status


def test_a_run_that_ends_while_it_is_read_is_not_taken_for_one_that_never_started(tmp_path, monkeypatch):
    folder, read = make_run(tmp_path, status="running"), RunFolder.state
    folder.leases.claim(1)
    folder.leases.renew(1)

    def read_just_before_the_end(self):
        state = read(self)
        folder.write_record(state.ended("succeeded", None, 2000.0))
        folder.leases.release(1)
        return state

    monkeypatch.setattr(RunFolder, "state", read_just_before_the_end)
    monkeypatch.setattr(JobsClient, "job", lambda self, job_id: None)
    current_state(folder)
    assert folder.record().status == "succeeded"
