"""What kinds share: the machinery that runs their workers."""
