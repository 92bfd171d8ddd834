"""Rewriting a graph so that no sum ever rounds, and so no order of summation can matter."""
