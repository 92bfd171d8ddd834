"""Export a model, load it, and score rows. A row's answer does not depend on its batch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# onnxruntime's Linux wheel reports telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from batchproof.errors import BatchproofError, InputError, ParityError

if TYPE_CHECKING:
    from batchproof.audit.promotion import promote
    from batchproof.audit.replay import replay
    from batchproof.compiler.export import export
    from batchproof.model import Model, load

__all__ = [
    "BatchproofError",
    "InputError",
    "Model",
    "ParityError",
    "export",
    "load",
    "promote",
    "replay",
]
__version__ = "0.1.0"

_LAZY = {
    "Model": "model",
    "load": "model",
    "export": "compiler.export",
    "promote": "audit.promotion",
    "replay": "audit.replay",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `batchproof --help` does not wait for onnxruntime.
    if name in _LAZY:
        return getattr(import_module(f"batchproof.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'batchproof' has no attribute {name!r}")
