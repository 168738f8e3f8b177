"""One retryable stage a file: read from the run, call the method, commit."""
