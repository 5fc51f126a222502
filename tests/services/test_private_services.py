"""The parts that keep other accounts out, and that explain a service's end, without the services."""

import contextlib
import json
import os
import socket
import stat
from dataclasses import asdict

import pytest

from raykiln import InputError
from raykiln.services.embedded import Embedded
from raykiln.services.owner_only import account_at
from raykiln.services.processes import Service, cause_in, end_services, keep_rays_logs, rotate
from raykiln.storage.home import home

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to become another account")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_home_is_private_and_an_earlier_releases_becomes_so(tmp_path):
    assert mode(home()) == 0o700
    (tmp_path / "home/runs").mkdir()
    (tmp_path / "home").chmod(0o755)
    assert mode(home()) == 0o700


@pytest.mark.parametrize(("given", "other_file"), [(0o1777, False), (0o755, True)])
def test_a_home_that_serves_others_stays_open_around_private_folders(tmp_path, given, other_file):
    (folder := tmp_path / "home").mkdir()
    folder.chmod(given)
    if other_file:
        (folder / "notes.txt").touch()
    assert mode(home()) == given
    assert [mode(folder / name) for name in ("runs", "cache", "mlflow", "services")] == [0o700] * 4


def test_a_folder_that_the_home_links_to_stays_shared(tmp_path):
    (team := tmp_path / "team").mkdir()
    (folder := tmp_path / "home").mkdir()
    for each in (team, folder):
        each.chmod(0o775)
    (folder / "runs").symlink_to(team)
    (folder / "notes.txt").touch()
    assert (mode(home() / "mlflow"), mode(team)) == (0o700, 0o775)


@as_root
@pytest.mark.parametrize("name", ["services", "config.toml"])
def test_what_another_account_has_put_into_the_home_is_refused(tmp_path, name):
    (planted := tmp_path / "home" / name).parent.mkdir()
    planted.touch() if planted.suffix else planted.mkdir()
    (tmp_path / "home").chmod(0o1777)
    os.chown(planted, 65534, 65534)
    with pytest.raises(InputError, match=f"{name} belongs to another account"):
        home()


@contextlib.contextmanager
def acting_as(account):
    own = os.geteuid()
    os.seteuid(account)
    try:
        yield
    finally:
        os.seteuid(own)


@pytest.mark.parametrize("account", [os.geteuid(), pytest.param(4321, marks=as_root)])
@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")])
def test_the_other_end_of_a_connection_is_known_until_it_is_closed(account, family, host):
    if family == socket.AF_INET6 and not os.path.exists("/proc/net/tcp6"):
        pytest.skip("needs IPv6")
    with acting_as(account):
        client = socket.socket(family)
    with client, socket.create_server(("127.0.0.1", 0)) as server:
        client.connect((host, server.getsockname()[1]))
        link, peer = server.accept()
        with link:
            client.shutdown(socket.SHUT_WR)
            assert account_at(peer, link.getsockname()) == account
            client.close()
            assert account_at(peer, link.getsockname()) is None


@pytest.fixture
def stand_in(tmp_path):
    """A process that is recorded as the embedded MLflow, in the way of release 0.1.0."""
    service = Service.spawn(["sleep", "600"], {"PATH": os.defpath}, tmp_path, tmp_path / "log", mark=str(tmp_path))
    (home() / "services").mkdir()
    (home() / "services/state.json").write_text(json.dumps({"services": {"mlflow": asdict(service)}}))
    yield service
    end_services([service])


def test_nothing_starts_beside_an_earlier_releases_open_services_until_they_are_down(stand_in):
    with pytest.raises(InputError, match="raykiln down"):
        Embedded().start([], keep=True, notify=print)
    assert stand_in.alive()
    assert Embedded().stop() == ["mlflow"]
    Embedded().start([], keep=True, notify=print)


def test_a_service_that_is_not_kept_ends_with_its_last_user(stand_in):
    with Embedded().in_use():
        with Embedded().in_use():
            pass
        assert stand_in.alive()
    assert not stand_in.alive()


def test_the_last_five_logs_are_kept(tmp_path):
    for start in range(7):
        rotate(log := tmp_path / "ray.log")
        log.write_text(str(start))
    assert [path.read_text() for path in sorted(tmp_path.glob("ray.log*"))] == list("65432")


def test_the_cause_outlives_rays_folder(tmp_path):
    log, session = tmp_path / "ray.log", tmp_path / "logs"
    log.write_text("Some Ray subprocesses exited unexpectedly:\n  \x1b[1mdashboard\x1b[22m [exit code=1]\n")
    session.mkdir()
    (session / "dashboard.err").write_text("Traceback:\n  line\nRuntimeError: Failed to bind to address\n")
    keep_rays_logs(log, session)
    assert cause_in(log) == "its dashboard ended with code 1 (RuntimeError: Failed to bind to address)"
    assert "Traceback" in log.read_text()
