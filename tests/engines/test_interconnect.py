"""The warning that NCCL cannot use RDMA, on hosts whose devices and limits are made up."""

import ctypes
import resource
from unittest import mock

import pytest
import torch

from raykiln.engines.gradient import interconnect, worker
from raykiln.engines.gradient.process_groups import World
from support.torch_runs import job_of, run_here

UNLIMITED, IPC_LOCK, NO_CAPABILITY = resource.RLIM_INFINITY, "0000000000004000", "00000000a80425fb"


@pytest.fixture
def warning(tmp_path, monkeypatch, caplog):
    """What the leader logs on such a host, beside a worker on `other` that lacks nothing."""

    def warn(files=True, devices=1, locked=UNLIMITED, capabilities=NO_CAPABILITY, other="b", device="cuda", env=()):
        (tmp_path / ("uverbs0" if files else "umad0")).touch()
        (tmp_path / "status").write_text(f"CapPrm:\t{IPC_LOCK}\nCapEff:\t{capabilities}\n")
        monkeypatch.setattr(interconnect, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(interconnect, "_STATUS", tmp_path / "status")
        monkeypatch.setattr(interconnect, "_usable_devices", lambda: devices)
        monkeypatch.setattr(resource, "getrlimit", lambda _: (locked, locked))
        monkeypatch.setattr("socket.gethostname", lambda: "a")
        monkeypatch.setattr(World, "gather_objects", lambda _, own: [[other, None], own])
        with mock.patch.dict("os.environ", env, clear=True):
            interconnect.warn_of_missing_rdma(World(0, 2, torch.device(device)))
        return caplog.text

    return warn


@pytest.mark.parametrize(
    ("host", "words"),
    [({"files": False}, "a has no device"), ({"devices": 0}, "ibverbs-providers"), ({"locked": 65536}, "only 64 KiB")],
)
def test_what_a_host_lacks_is_named(warning, host, words):
    assert "on 1 of 2 hosts" in (text := warning(**host)) and words in text


@pytest.mark.parametrize(
    "host",
    [
        {},
        {"locked": 65536, "capabilities": IPC_LOCK},
        {"files": False, "other": "a"},
        {"files": False, "device": "cpu"},
        {"files": False, "env": {"NCCL_NET": "Socket"}},
    ],
    ids=str,
)
def test_nothing_is_said_where_rdma_works_or_is_not_wanted(warning, host):
    assert warning(**host) == ""


def test_a_host_without_the_library_has_no_usable_device(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", mock.Mock(side_effect=OSError))
    assert interconnect._usable_devices() == 0


def test_every_attempt_looks():
    with mock.patch.object(worker, "warn_of_missing_rdma") as look:
        run_here(job_of("odd"))
    look.assert_called_once()
