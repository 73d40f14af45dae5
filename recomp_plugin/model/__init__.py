"""Find a model's layers, wrap them, and take over their checkpointing."""
