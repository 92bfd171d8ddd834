"""Runs of fixed sizes through reused buffers: the same code on the CPU and on a GPU.

Fixed shapes are what float32 needs for its promise. Fixed shapes and fixed addresses are what a
CUDA graph needs to be replayed.
"""

from collections.abc import Sequence
from threading import Lock

import numpy as np
import onnxruntime as ort

from batchproof.bundle.manifest import Manifest, TensorSpec
from batchproof.runtime.session import Session
from batchproof.tensors import Tensors, count_rows


class BoundRunner:
    """Pads each run to the smallest of `sizes` that holds it."""

    def __init__(
        self, session: Session, manifest: Manifest, sizes: Sequence[int], card: int | None = None
    ) -> None:
        self.session = session
        self._slots = [_Slot(session, manifest, size, card) for size in sorted(sizes)]
        self._lock = Lock()

    def __call__(self, inputs: Tensors) -> Tensors:
        rows = count_rows(inputs)
        slot = next(slot for slot in self._slots if slot.size >= rows)
        with self._lock:
            return slot.run(inputs, rows)


class _Slot:
    def __init__(self, session: Session, manifest: Manifest, size: int, card: int | None) -> None:
        def allocate(spec: TensorSpec) -> ort.OrtValue:
            place = ("cpu", 0) if card is None else ("cuda", card)
            shape = [size, *spec.shape]
            return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.dtype(spec.dtype), *place)

        self.size = size
        self._session = session
        self._staged = {s.name: np.empty((size, *s.shape), s.dtype) for s in manifest.inputs}
        self._inputs = {spec.name: allocate(spec) for spec in manifest.inputs}
        self._outputs = {spec.name: allocate(spec) for spec in manifest.graph_outputs}
        self._binding = session.io_binding()
        for name, buffer in self._inputs.items():
            self._binding.bind_ortvalue_input(name, buffer)
        for name, buffer in self._outputs.items():
            self._binding.bind_ortvalue_output(name, buffer)
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(size))
        self._copies_are_async = card is not None

    def run(self, inputs: Tensors, rows: int) -> Tensors:
        for name, staged in self._staged.items():
            staged[:rows] = inputs[name]
            # Padding repeats a row of this run: zeros may be an invalid index, and stale rows
            # would let one request's failure reach the next.
            staged[rows:] = staged[0]
            self._inputs[name].update_inplace(staged)
        if self._copies_are_async:
            self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding, self._options)
        return {name: buffer.numpy()[:rows].copy() for name, buffer in self._outputs.items()}
