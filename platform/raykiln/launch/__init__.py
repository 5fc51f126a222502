"""Get a job onto a cluster and see it through: the embedded services, the Jobs client and the driver."""
