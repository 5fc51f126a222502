"""`events`: Residual TPP (Yuan and Fang, 2025)."""
