"""A graph in, a bundle out. `pipeline.py` is the whole story."""
