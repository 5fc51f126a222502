"""Sweeps: many runs of one job, chosen and cut short by Ray Tune."""
