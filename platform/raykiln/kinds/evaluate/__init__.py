"""Score any kind's model, as a job."""
