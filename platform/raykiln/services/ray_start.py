"""Ray's command line, without the server for ray:// clients unless a port is given for it.

Raykiln has no use for that server. It binds its port seconds after the head has begun to answer, and if it fails,
`ray start --block` ends the whole head. Ray leaves it out only where its dependencies are missing.

The node also starts its workers with `quick_setup_worker.py`.
"""

from ray._private import ray_constants
from ray.scripts import scripts

from raykiln.services import quick_setup_worker

if __name__ == "__main__":
    vars(scripts)["get_ray_client_dependency_error"] = ImportError
    ray_constants.SETUP_WORKER_FILENAME = quick_setup_worker.__file__  # Ray joins it to a folder, and it is absolute.
    scripts.main()
