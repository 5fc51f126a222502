"""Run the real command line."""

import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import yaml

import raykiln
from raykiln.cli.app import main

PLUGIN = Path(__file__).parent / "plugin"


class Cli:
    def __init__(self, home, cwd):
        self.home, self.cwd = home, cwd

    def _options(self, words, env):
        own = {"RAYKILN_HOME": str(self.home), "PYTHONPATH": str(PLUGIN)}
        return {
            "args": [sys.executable, "-m", "raykiln", *map(str, words)],
            "env": {**os.environ, **own, **(env or {})},
            "cwd": self.cwd,
            "text": True,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }

    def _run(self, **options):
        return subprocess.run(**options, timeout=280)

    def in_process(self):
        """The same program inside the test's process, which saves its imports.

        It suits a command that starts no service, gets no signal and imports no module of the user's.
        """
        return _InProcess(self.home, self.cwd)

    def __call__(self, *words, code=0, env=None):
        result = self._run(**self._options(words, env))
        assert result.returncode == code, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        assert "Traceback" not in result.stderr
        return result

    def json(self, *words, code=0, env=None):
        return json.loads(self(*words, "--json", code=code, env=env).stdout)

    def start(self, *words, env=None):
        return subprocess.Popen(**self._options(words, env))

    def register(self, run_id, name):
        """The registered model, as MLflow loads it."""
        import mlflow  # Only once the telemetry is off.

        uri = self.json("register", run_id, name, "--alias", "best")["tracking_uri"]
        with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=uri):
            model = mlflow.pyfunc.load_model(f"models:/{name}@best")
        assert model.metadata.signature.outputs
        return model

    def kill_worker(self, title):
        self.worker(title).kill()

    def worker(self, title):
        """A Ray worker of this home's own cluster, whose head has its HOME there."""
        for process in psutil.process_iter(["cmdline"]):
            named = title in "".join((process.info["cmdline"] or [])[:1])
            if named and process.parent().environ().get("HOME", "").startswith(str(self.home)):
                return process
        raise AssertionError(f"no worker is named {title}")

    def job(self, name, /, **values):
        path = self.cwd / f"{name}.yaml"
        path.write_text(yaml.safe_dump(values, sort_keys=False))
        return path


class _InProcess(Cli):
    def _run(self, args, env, cwd, **_):
        words, code = args[args.index("raykiln") :], 0
        with (
            mock.patch.dict(os.environ, env),
            mock.patch.multiple(sys, argv=words, path=[*env["PYTHONPATH"].split(os.pathsep), *sys.path]),
            mock.patch.object(logging.getLogger("raykiln"), "handlers", []),
            contextlib.chdir(cwd),
            contextlib.redirect_stdout(io.StringIO()) as stdout,
            contextlib.redirect_stderr(io.StringIO()) as stderr,
        ):
            try:
                main()
            except SystemExit as ending:
                code = ending.code
            finally:
                raykiln.use_cluster(None)
        return subprocess.CompletedProcess(args, code, stdout.getvalue(), stderr.getvalue())


def eventually(condition, seconds=150):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return value
