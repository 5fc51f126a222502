"""The process that owns a run: its attempts, its children and its watches."""
