"""A run in its store: reading it, advancing it, and taking results out of it."""
