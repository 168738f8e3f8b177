"""The engine that needs no server: Transformers, in this process."""
