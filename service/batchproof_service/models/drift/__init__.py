"""Comparing recent traffic with what training saw. Nothing here can change an answer."""
