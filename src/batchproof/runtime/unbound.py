"""Runs of whatever shape they come in, for a model whose rows cannot be padded."""

import numpy as np
import onnxruntime as ort

from batchproof.bundle.manifest import Manifest
from batchproof.runtime.session import Session, run_session
from batchproof.tensors import Array, Tensors


class UnboundRunner:
    def __init__(self, session: Session, manifest: Manifest) -> None:
        self.session = session
        self._names = [spec.name for spec in manifest.graph_outputs]

    def __call__(self, inputs: Tensors) -> Tensors:
        aligned = {name: _aligned(array) for name, array in inputs.items()}
        return run_session(self.session, aligned, self._names)


def _aligned(array: Array) -> ort.OrtValue:
    """A copy in onnxruntime's memory: the order of a float32 sum may follow its address."""
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), array.dtype, "cpu", 0)
    value.update_inplace(np.ascontiguousarray(array))
    return value
