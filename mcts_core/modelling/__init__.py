"""The PyTorch code that the engines and the trainer share."""
