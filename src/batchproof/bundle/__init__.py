"""A model on disk: its folder, its manifest and its statistics."""

from batchproof.bundle.folder import Bundle

__all__ = ["Bundle"]  # Stored pickles look for it here.
