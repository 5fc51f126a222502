"""From solver files to memory-mapped rows of points."""
