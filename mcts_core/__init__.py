"""The method as a plain library: problems, grading, search, pairs, losses and evaluation."""
