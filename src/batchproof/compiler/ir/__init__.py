"""The graph that every stage works on: building it, and running it."""
