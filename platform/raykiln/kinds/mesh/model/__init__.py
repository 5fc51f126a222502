"""Transolver (Wu et al., ICML 2024) and Transolver++ (Luo et al., ICML 2025) in plain PyTorch."""
