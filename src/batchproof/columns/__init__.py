"""What a value means: rows to tensors and back, and generated rows."""
