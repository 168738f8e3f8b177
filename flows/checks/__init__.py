"""Finding mistakes before a run pays for them."""
