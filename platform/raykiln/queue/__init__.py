"""When a job may start: the dispatcher of waiting jobs, the admission ledger, and asking an autoscaler for nodes."""
