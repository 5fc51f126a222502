"""From a file of any format to a `Mesh`. Nothing here knows of jobs."""
