"""Reasons: how far each column moved a score."""
