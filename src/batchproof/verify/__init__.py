"""Finding out whether, and why, a model's answers change with the batch."""
