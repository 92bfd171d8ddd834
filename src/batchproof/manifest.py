"""Where stored pickles of a `Model` look for the manifest's classes."""

from batchproof.bundle.manifest import Column, Manifest, Probe, Table, TensorSpec

__all__ = ["Column", "Manifest", "Probe", "Table", "TensorSpec"]
