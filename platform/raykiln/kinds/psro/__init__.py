"""PSRO (Lanctot et al., 2017) and Ex²PSRO (Nguyen, Gu and Wellman, 2025) for two-player games."""
