"""A job as another scheduler takes it, on a cluster of its own."""
