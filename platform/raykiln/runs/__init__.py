"""The run folder: status, journal, logs and checkpoints. It is the truth that all else mirrors."""
