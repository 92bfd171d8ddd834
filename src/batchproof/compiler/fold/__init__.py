"""Folding frozen batch norms into the linear layers beside them, in float64."""
