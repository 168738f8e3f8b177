"""Monte Carlo Tree Search over reasoning steps."""
