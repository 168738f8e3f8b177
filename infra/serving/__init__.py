"""A round's model in the form that MLflow loads."""
