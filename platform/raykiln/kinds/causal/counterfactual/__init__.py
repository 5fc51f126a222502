"""`causal.counterfactual`: triangular monotone causal models (Chen and Du, 2025)."""
