"""What the core knows of the service: its options, its type names, and how to start it."""
