"""One training loop on Ray Train and DeepSpeed, for every kind that follows a gradient."""
