"""A job against its kind, a sweep against its space, and a resume against its run."""
