"""Talking to a cluster: the Jobs client, profiles, nodes, versions and the set-up of workers."""
