"""Everything that changes a stored run."""
