"""The decision log: what was answered, written as it is served, and replayed later."""
