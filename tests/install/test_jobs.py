"""Each kind runs in an environment that has only its own extra, and names that extra where it is missing."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.testing import Subject

pytestmark = pytest.mark.timeout(1800)  # The first test waits for the downloads.

# `evaluate` needs a model, and so has a test of its own.
KINDS = {kind.name: kind for kind in raykiln.list_kinds() if kind.name != "evaluate"}
ONE_OF_EACH_FAMILY = {(name.partition(".")[0], kind.extra): name for name, kind in KINDS.items()}.values()


class User:
    """Somebody in an empty folder, who has one environment and nothing of the checkout."""

    def __init__(self, programs, folder):
        self.programs, self.folder = programs, folder
        self.env = {"PATH": f"{programs}:{os.defpath}", "HOME": str(folder / "home"), "LANG": "C.UTF-8"}
        (folder / "home").mkdir()
        (folder / "project").mkdir()

    def __call__(self, program, *words, code=0):
        command = [self.programs / program, *words]
        result = subprocess.run(command, env=self.env, cwd=self.folder / "project", capture_output=True, text=True)
        assert result.returncode == code and "Traceback" not in result.stderr, f"{result.stdout}\n{result.stderr}"
        return result

    def run_template(self, kind, *words, code=0):
        """What `raykiln init` prints, as the kind's first example and `verify` shorten it."""
        subject = Subject(kind, self.folder / "project")  # Writes the example's data.
        subject.template.write_text(self("raykiln", "init", kind).stdout)
        example = next(iter(subject.examples.values()))
        changes = {**load_job(subject.template, example).job.shortened(), **example}
        overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in changes.items()]
        return self("raykiln", "run", subject.template.name, *overrides, *words, "--json", code=code)


def require_success(result):
    run = json.loads(result.stdout)
    assert run["status"] == "succeeded" and run["result"] and Path(run["report"]).stat().st_size
    return run


@pytest.mark.parametrize(
    ("source", "kind"), [*(("wheel", name) for name in KINDS), *(("git", name) for name in ONE_OF_EACH_FAMILY)]
)
def test_a_kind_runs_with_only_its_extra(installed, tmp_path, source, kind):
    require_success(User(installed(source, KINDS[kind].extra), tmp_path).run_template(kind, "--local"))


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.extra])
def test_a_kind_whose_extra_is_missing_names_it(installed, tmp_path, kind):
    refused = User(installed("wheel", None), tmp_path).run_template(kind, "--local", code=2)
    assert f"[{KINDS[kind].extra}]" in refused.stderr


def test_a_model_is_scored_and_exported_with_no_extra(installed, tmp_path):
    user = User(installed("wheel", None), tmp_path)
    (tmp_path / "project/fit.yaml").write_text("kind: preferences\ndata: {files: 'example:comparisons.csv'}\n")
    user("raykiln", "run", "fit.yaml", "--local")
    user("raykiln", "export", "fit", "my-model")
    user("raykiln", "init", "evaluate", "-o", "score.yaml")
    assert require_success(user("raykiln", "run", "score.yaml", "--local", "--json"))["inputs"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_environment_has_its_own_raykiln_and_no_other_extra(installed, tmp_path, source):
    user = User(programs := installed(source, None), tmp_path)
    names = ["raykiln", "pytest", "transformers", "vtk", "zuko", "e3nn", "mujoco"]
    script = f"import importlib.util as u; print(*(s.origin for s in map(u.find_spec, {names}) if s), sep='\\n')"
    [found] = user("python", "-c", script).stdout.splitlines()
    assert Path(found).is_relative_to(programs.parent)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_job_runs_on_the_embedded_ray_and_reaches_mlflow(installed, tmp_path, source):
    user = User(installed(source, None), tmp_path)
    try:
        run = require_success(user.run_template("torch"))
    finally:
        user("raykiln", "down")
    assert not run["local"] and run["mlflow"]["run_id"] and run["mlflow"]["error"] is None
