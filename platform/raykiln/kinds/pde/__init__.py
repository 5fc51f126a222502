"""`pde.multipdenet`: a coarse solver that learns to follow fine ones."""
