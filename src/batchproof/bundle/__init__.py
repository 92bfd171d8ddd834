"""A model on disk: its folder, its manifest and its statistics."""

import sys

from batchproof.bundle import manifest
from batchproof.bundle.folder import Bundle

# A pickle names the module of each class in it. Stored pickles of a `Model` from bundle format 1
# look for `batchproof.bundle.Bundle`, and then for the classes of `batchproof.manifest`.
__all__ = ["Bundle"]
sys.modules["batchproof.manifest"] = manifest
