"""The embedded Ray and MLflow, and the nodes of a team's cluster."""
