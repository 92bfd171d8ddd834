"""What a model's rows mean: rows to tensors, and tensors back to answers."""
