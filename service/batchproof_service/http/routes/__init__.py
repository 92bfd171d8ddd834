"""The routes that FastAPI serves, and its description of those that it does not."""
