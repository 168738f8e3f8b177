"""MLflow, and the figures of a stage that is still running."""
