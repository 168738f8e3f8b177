"""Training with DeepSpeed in child processes."""
