"""The request formats. Each turns a body into checked tensors, and outputs into a body."""
