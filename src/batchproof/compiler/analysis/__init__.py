"""What a graph does with its rows and their lengths."""
