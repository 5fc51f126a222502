"""The user's machine: pick the cluster, bundle a job's code and data, and submit it."""
