"""The script that starts a worker process does what Ray's own would."""

import json
import subprocess
import sys

import pytest
from ray._private.runtime_env.context import RuntimeEnvContext
from ray._private.workers import setup_worker

from raykiln.services import quick_setup_worker

WORKER = "import json, os, sys; print(json.dumps([sys.argv, os.getcwd(), os.environ['GIVEN'], os.environ['HOME']]))"


@pytest.mark.parametrize(
    ("context", "imports_ray"),
    [
        (RuntimeEnvContext(env_vars={"GIVEN": "two 'words'"}), False),
        (RuntimeEnvContext(env_vars={"GIVEN": "${HOME}/bin"}), True),
        (RuntimeEnvContext(env_vars={"GIVEN": ""}, command_prefix=["cd", "/", "&&"]), True),
    ],
)
def test_a_worker_starts_as_under_rays_script_and_without_ray_if_it_can(tmp_path, context, imports_ray):
    (worker := tmp_path / "worker.py").write_text(WORKER)
    words = [worker, "--name=a b", "--language=PYTHON", f"--serialized-runtime-env-context={context.serialize()}"]
    ours, rays = (
        subprocess.run([sys.executable, "-X", "importtime", script.__file__, *words], capture_output=True, check=True)
        for script in (quick_setup_worker, setup_worker)
    )
    assert json.loads(ours.stdout) == json.loads(rays.stdout)
    assert (b"ray._raylet" in ours.stderr) == imports_ray
