"""`env.pip` on a node, with the real pip and git."""

import json
import os
import subprocess
import sys

from raykiln.cluster.packages import ORDER_FILE, order
from support.leaks import command_lines, files_that_hold, holds
from support.package_index import behind_login, write_wheel

TOKEN = "mark3f1c9a0b7d2e4f6a8c"

BACKEND = """
import shutil, kiln_tool

def build_wheel(folder, *others, **more):
    shutil.copy(name := "kiln_source-1.0-py3-none-any.whl", folder)
    return name
"""


def publish_repository(served, work):
    """A project whose build needs a package of the private index."""
    (work := work / "project").mkdir()
    write_wheel(work, "kiln_source", "VALUE = 'from git'").rename(work / "kiln_source-1.0-py3-none-any.whl")
    (work / "backend.py").write_text(BACKEND)
    build = 'requires = ["kiln-tool"]\nbuild-backend = "backend"\nbackend-path = ["."]'
    (work / "pyproject.toml").write_text(f"[build-system]\n{build}\n")
    script = 'git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a; git clone -q --bare . "$0"'
    subprocess.run(["sh", "-ec", f'{script}; git -C "$0" update-server-info', served / "project"], cwd=work, check=True)


def test_logins_reach_pip_git_and_builds_and_are_on_no_command_line_and_no_disk(tmp_path):
    served, folder = tmp_path / "served", tmp_path / "module"
    write_wheel(served, "kiln_tool", "")
    write_wheel(served, "tomlkit", "VALUE = 'newer than the node has'", version="999")
    write_wheel(served, "colorsys", "raise SystemExit('an old copy of a standard module')")
    publish_repository(served, tmp_path)
    folder.mkdir()
    script = (
        "import json, subprocess; from raykiln.cluster.packages import use_packages; python = use_packages([]);"
        "assert use_packages([]) == python; import colorsys, kiln_source, tomlkit;"
        "subprocess.run([python, '-c', 'import yaml'],"
        "check=True); print(json.dumps([kiln_source.VALUE, tomlkit.VALUE]))"
    )
    with behind_login(served, f"{TOKEN}:") as host, command_lines() as lines:
        wanted = [f"kiln-source @ git+http://${{TOKEN}}@{host}/project", "tomlkit>=999", "pyyaml", "colorsys"]
        (folder / ORDER_FILE).write_bytes(order(wanted, {}))
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(folder), "PIP_CONFIG_FILE": os.devnull, "TOKEN": TOKEN}
        env["PIP_INDEX_URL"] = f"http://{TOKEN}@{host}/simple"
        values = json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    assert values == ["from git", "newer than the node has"]
    assert any(b"kiln-tool" in line and host.encode() in line for line in lines)
    assert not [line for line in lines if holds(line, TOKEN)]
    assert not files_that_hold(TOKEN, folder)
    assert subprocess.run([sys.executable, "-c", "import tomlkit; tomlkit.parse"]).returncode == 0


def test_jobs_share_packages_only_if_they_ask_the_same_index():
    one, same, other = (order(["a"], {"PIP_INDEX_URL": f"https://{each}/simple"}) for each in ("k1@a", "k2@a", "k1@b"))
    assert one == same != other and b"k1" not in one
