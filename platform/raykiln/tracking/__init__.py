"""The mirror from a run folder to MLflow."""
