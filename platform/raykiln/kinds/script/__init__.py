"""Any program, started on each worker as `torchrun` would start it."""
