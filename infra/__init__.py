"""Everything outside the process: engines, the trainer, stores, tracking and the sandbox."""
