"""Takes the place of the script with which a raylet starts each worker process of a job.

Ray's own imports all of Ray, only to set the job's variables and run the worker, which imports Ray again. This one
leaves to it whatever needs more than that. The raylet knows the script by the end of its name.
"""

import argparse
import json
import os
import runpy
import sys


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    options, arguments = parser.parse_known_args()
    variables, python = options.context.pop("env_vars", {}), options.context.pop("py_executable", None)
    expands = any("$" in value for value in variables.values())
    if options.language == "PYTHON" and python == sys.executable and not (expands or any(options.context.values())):
        os.execve(python, [python, *arguments], os.environ | variables)
    runpy.run_module("ray._private.workers.setup_worker", run_name="__main__")


if __name__ == "__main__":
    main()
