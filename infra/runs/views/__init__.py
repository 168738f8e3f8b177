"""What people and programs read off a stored run: its status, comparisons and exports."""
