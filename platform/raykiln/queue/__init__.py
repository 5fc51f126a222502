"""When a job may start: the admission ledger, and asking an autoscaler for nodes."""
