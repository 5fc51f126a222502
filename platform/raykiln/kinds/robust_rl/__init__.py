"""Robust average-reward RL by reduction to a discounted problem (Roch, Atia and Wang, 2025)."""
