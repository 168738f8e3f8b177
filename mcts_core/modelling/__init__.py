"""The PyTorch that engines and the trainer share."""
