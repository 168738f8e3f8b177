"""Users' tools, in processes of their own."""
