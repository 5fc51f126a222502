"""Which of the user's files go with a job."""

import subprocess

import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.client.bundle import own_code_of
from raykiln.client.code import find_own_code
from raykiln.client.resuming import code_changes
from raykiln.runs.stored_code import unzip, zip_files

FILES = {
    ".gitignore": "*.json\nkeys.py\n*.so\n_version.py\n",
    "plant/__init__.py": "",
    "plant/envs.py": "import keys, units\nmake = None",
    "plant/_version.py": "",
    "plant/fast.so": "",
    "plant/credentials.json": "hunter2",
    "plant/é [1]/.gitignore": "!table.json\nprivate/\n",
    "plant/é [1]/table.json": "{}",
    "plant/é [1]/private/notes.txt": "hunter2",
    "keys.py": "KEY = 'hunter2'",
    "units.py": "",
}
SENT = [
    "plant/__init__.py",
    "plant/_version.py",
    "plant/envs.py",
    "plant/fast.so",
    "plant/é [1]/table.json",
    "units.py",
]
LEFT_OUT = ["keys.py", "plant/credentials.json", "plant/é [1]/private/notes.txt"]


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "project"


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def job_of(project):
    ppo = {"learner": {"name": "ppo"}, "uncertainty": {"set": "contamination"}}
    return {"kind": "robust-rl", **ppo, "env": {"id": f"{project}/plant/envs.py:make"}}


def found(project):
    code = find_own_code("raykiln", [f"{project}/plant/envs.py:make"])
    return sorted(code.files), sorted(code.left_out)


@pytest.mark.parametrize("repository", [".", "..", None])
def test_what_git_ignores_stays_behind_and_check_says_so(project, repository):
    if repository:
        git(project / repository, "init")
    travels = raykiln.check(job_of(project)).to_json()["travels"]
    assert (travels["code"], travels["left_out"]) == (SENT, LEFT_OUT)
    assert sorted(unzip(own_code_of(load_job(job_of(project))))) == SENT


@pytest.mark.parametrize("refused", [False, True])
def test_the_rules_of_a_folder_further_up_hold_with_no_repository_that_git_takes(project, refused):
    (project / ".gitignore").rename(project.parent / ".gitignore")
    if refused:
        (project.parent / ".git").write_text("gitdir: /nowhere")
    assert found(project) == (SENT, LEFT_OUT)


def test_an_ignored_clone_and_a_link_to_an_ignored_file_stay_behind(project):
    git(project, "init")
    git(project / "plant/é [1]/private", "init")
    (project / "key.json").write_text("hunter2")
    (project / "plant/key").symlink_to("../key.json")
    assert found(project) == (SENT, sorted([*LEFT_OUT, "plant/key"]))


def test_a_tracked_file_goes_whatever_the_patterns_say(project):
    git(project, "init")
    git(project, "add", "--force", "plant/credentials.json")
    assert "plant/credentials.json" in found(project)[0]


def test_a_repository_inside_the_package_has_its_own_rules(project):
    git(project, "init")
    git(project / "plant/é [1]", "init")
    assert found(project) == (SENT, LEFT_OUT)


def test_a_package_behind_a_link_is_held_to_the_rules_where_it_lies(project, tmp_path):
    git(project, "init")
    (tmp_path / "plant").symlink_to(project / "plant")
    assert "plant/credentials.json" in found(tmp_path)[1]


@pytest.mark.parametrize("cause", ["an ignored folder", "no git"])
def test_only_code_goes_where_git_cannot_tell_the_files_apart(project, monkeypatch, cause):
    git(project.parent, "init")
    if cause == "no git":
        monkeypatch.setenv("PATH", "")
    else:
        (project.parent / ".gitignore").write_text("project/\n")
    sent, left_out = found(project)
    assert {"plant/envs.py", "units.py"} <= set(sent)
    assert left_out == ["plant/credentials.json", "plant/é [1]/private/notes.txt", "plant/é [1]/table.json"]


def test_a_run_that_stored_an_ignored_file_resumes_with_it(project):
    stored = zip_files({name: (project / name).read_bytes() for name in SENT + LEFT_OUT})
    today = own_code_of(load_job(job_of(project)), stored)
    assert not code_changes(stored, today) and unzip(today) == unzip(stored)
