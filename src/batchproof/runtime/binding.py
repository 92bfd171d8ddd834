"""Runs of fixed sizes through reused buffers: the same code on the CPU and on a GPU.

Fixed shapes are what float32 needs for its promise. Fixed shapes and fixed addresses are what a
CUDA graph needs to be replayed.
"""

from collections.abc import Sequence
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np
import onnxruntime as ort

from batchproof.bundle.manifest import Manifest, TensorSpec
from batchproof.runtime.padding import fixed_widths, rows_at
from batchproof.runtime.session import Session, run_session
from batchproof.tensors import Array, Tensors, count_rows, row_lengths, take


def run_shapes(manifest: Manifest, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The width and the rows of every fixed run, in order. With no open length, the width is 0."""
    length = manifest.length
    if length is None:
        return [(0, size) for size in sorted(sizes)]
    if not length.padding:
        return []
    widths = fixed_widths(length)
    return sorted({(width, rows_at(width, length, size)) for width in widths for size in sizes})


class BoundRunner:
    """Pads each run to the smallest of `sizes` that holds it.

    On the CPU, runs that overlap get buffers of their own. On a GPU they take turns, since a
    captured graph knows one set of addresses.
    """

    def __init__(
        self, session: Session, manifest: Manifest, sizes: Sequence[int], card: int | None = None
    ) -> None:
        self.session = session
        self._open_inputs = manifest.open_inputs
        self._new_buffers = partial(_Buffers, session, manifest, card)
        self._on_card = card is not None
        self._free: dict[tuple[int, int], SimpleQueue[_Buffers]] = {}
        for graph_id, shape in enumerate(run_shapes(manifest, sizes), start=1):
            self._free[shape] = SimpleQueue()
            self._free[shape].put(self._new_buffers(*shape, graph_id))

    def __call__(self, inputs: Tensors) -> Tensors:
        rows, width = count_rows(inputs), 0
        if self._open_inputs:
            width = row_lengths(take(inputs, slice(1)), self._open_inputs)[0]
        shape = next(shape for shape in self._free if shape[0] == width and shape[1] >= rows)
        free = self._free[shape]
        try:
            buffers = free.get(block=self._on_card)
        except Empty:
            buffers = self._new_buffers(*shape, graph_id=0)
        try:
            return buffers.run(inputs, rows)
        finally:
            free.put(buffers)


class _Buffers:
    """The inputs and outputs of a run of one shape, bound to the session."""

    def __init__(
        self,
        session: Session,
        manifest: Manifest,
        card: int | None,
        width: int,
        size: int,
        graph_id: int,
    ) -> None:
        def allocate(spec: TensorSpec) -> ort.OrtValue:
            place = ("cpu", 0) if card is None else ("cuda", card)
            shape = [size, *spec.at(width).shape]
            return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.dtype(spec.dtype), *place)

        self._session = session
        self._staged = {
            s.name: np.empty((size, *s.at(width).shape), s.dtype) for s in manifest.inputs
        }
        self._inputs = {spec.name: allocate(spec) for spec in manifest.inputs}
        self._outputs = {spec.name: allocate(spec) for spec in manifest.graph_outputs}
        self._binding = session.io_binding()
        for name, buffer in self._inputs.items():
            self._binding.bind_ortvalue_input(name, buffer)
        for name, buffer in self._outputs.items():
            self._binding.bind_ortvalue_output(name, buffer)
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))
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


class UnboundRunner:
    """Runs rows in whatever shape they come."""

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
