"""Ray's command line, without the server for ray:// clients unless a port is given for it.

Raykiln has no use for that server. It binds its port seconds after the head has begun to answer, and if it fails,
`ray start --block` ends the whole head. Ray leaves it out only where its dependencies are missing.
"""

from ray.scripts import scripts

if __name__ == "__main__":
    vars(scripts)["get_ray_client_dependency_error"] = ImportError
    scripts.main()
