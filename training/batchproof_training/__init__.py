"""Tables in, bundles out."""

from batchproof_training.trainer import Trained, train

__all__ = ["Trained", "train"]
