import os
import platform

import pytest

import raykiln
from raykiln import InputError
from raykiln.client.target import Target
from raykiln.cluster.machine import compare_versions, installed_versions
from raykiln.cluster.profiles import config_path
from support.runs import make_run


@pytest.fixture
def cli(cli):
    return cli.in_process()


@pytest.fixture(autouse=True)
def no_cluster_afterwards():
    yield
    raykiln.use_cluster(None)


def write_config(text, encoding="utf-8"):
    config_path().parent.mkdir(exist_ok=True)
    config_path().write_bytes(text.encode(encoding))


def test_a_profile_wins_over_the_shell_and_a_flag_over_the_profile(cli, tmp_path):
    ids = {name: make_run(tmp_path / name).store.name for name in ("shell", "profile", "flag")}
    cli("cluster", "add", "lab", "--storage", "profile")
    shell = {"RAYKILN_STORAGE": str(tmp_path / "shell")}
    assert cli.json("ls", env=shell)[0]["id"] == ids["shell"]
    assert cli.json("ls", env=shell | {"RAYKILN_CLUSTER": "lab"})[0]["id"] == ids["profile"]
    assert cli.json("ls", "--cluster", "lab", "--storage", "flag", env=shell)[0]["id"] == ids["flag"]
    assert f"raykiln logs {ids['profile']} --cluster lab" in cli("status", ids["profile"], "--cluster", "lab").stderr
    assert "no checkpoint" in cli("llm", "generate", ids["profile"], "--cluster", "lab", code=2).stderr
    assert "Did you mean lab?" in cli("ls", "--cluster", "lba", code=2).stderr


def test_switching_clusters_leaves_nothing_of_the_last_one(monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://shell.invalid")
    before = dict(os.environ)
    raykiln.add_cluster(
        "a", address="http://a.invalid", tracking_uri="http://localhost:1", nodes_tracking_uri="http://m"
    )
    raykiln.add_cluster("b", address="http://b.invalid")
    raykiln.use_cluster("a")
    assert (Target.choose(None).address, Target.choose(None).tracking_for_nodes()) == ("http://a.invalid", "http://m")
    assert Target(None, "http://an-earlier-one").tracking_for_nodes() == "http://an-earlier-one"
    raykiln.use_cluster("b")
    assert Target.choose(None) == Target("http://b.invalid", None)
    raykiln.use_cluster(None)
    assert dict(os.environ) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_editing_keeps_the_users_comments_and_shows_no_password(encoding):
    write_config('# Ours.\r\n[clusters.a]\r\naddress = "http://a"  # é\r\ncache = "/c"\r\n', encoding)
    raykiln.add_cluster("b.2", tracking_uri="http://me:hunter2@m")
    raykiln.add_cluster("a", storage="s3://bucket/runs", cache="")
    assert raykiln.list_clusters() == {
        "a": {"address": "http://a", "storage": "s3://bucket/runs"},
        "b.2": {"tracking_uri": "http://m"},
    }
    raykiln.remove_cluster("b.2")
    text = config_path().read_text()
    assert "# Ours." in text and "# é" in text and "hunter2" not in text
    assert config_path().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[clusters.a\n", "not valid TOML"),
        ("[cluster.a]\n", r"\[clusters.NAME\]"),
        ('[clusters.a]\nadress = "x"\n', "Did you mean address"),
        ("[clusters.a]\naddress = 8265\n", "in quotes"),
    ],
)
def test_a_wrong_file_is_refused_and_left_alone(text, advice):
    write_config(text)
    with pytest.raises(InputError, match=advice):
        raykiln.add_cluster("b", address="http://b")
    assert config_path().read_text() == text


def test_another_ray_or_an_old_python_is_refused_and_a_newer_python_warned_of():
    same = installed_versions(["ray"])
    assert compare_versions(same | {"python": ".".join([*platform.python_version_tuple()[:2], "99"])}) == []
    assert "use the cluster's version" in compare_versions(same | {"python": "3.99.0"})[0]
    with pytest.raises(InputError, match=r"(?s)Ray 2\.9\.3.*Install this Raykiln.*needs 3\.11"):
        compare_versions({"ray": "2.9.3", "python": "3.10.4"})
