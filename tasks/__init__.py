"""One retryable stage a file: read from the store, call the method, commit."""
