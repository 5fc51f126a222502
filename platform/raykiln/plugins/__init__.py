"""What a kind declares, how installed kinds are found, and how their models are loaded."""
