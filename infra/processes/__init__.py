"""Child processes, which cannot outlive their parent."""
