"""The decision log, from writing to replay and erasure, and the promotion of a version."""
