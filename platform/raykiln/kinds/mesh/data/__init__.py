"""From a job's mesh files to memory-mapped rows of points."""
