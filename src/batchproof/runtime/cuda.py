"""The part of running a model that only a GPU needs."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import onnxruntime as ort

from batchproof.bundle.manifest import Manifest
from batchproof.errors import DeviceError
from batchproof.runtime import cuda_thread
from batchproof.runtime.binding import BoundRunner, UnboundRunner, run_shapes
from batchproof.runtime.devices import cuda_words, device_error
from batchproof.runtime.graph_outline import read_outline
from batchproof.runtime.padding import filled_run
from batchproof.runtime.session import Session, open_session
from batchproof.tensors import Tensors, changed_rows

# Opens sessions while the CUDA thread goes on serving. An allocation spoils a capture in progress,
# but only a load captures, so it is enough that models load one at a time.
_LOADER = ThreadPoolExecutor(1, thread_name_prefix="cuda-loader")

_LOG_ERRORS_ONLY = 3


class _Mode(NamedTuple):
    capture: bool  # as a CUDA graph
    cpu_fallback: bool
    note: str  # for the user, if a model cannot be run this way and goes on to the next


# The best first. A capture needs the CPU for arithmetic on shapes, and allows nothing else there.
_MODES = [
    _Mode(True, True, "The model cannot be captured as a CUDA graph, and runs uncaptured"),
    _Mode(False, False, "Some of the model's nodes have no CUDA kernel, and run on the CPU"),
    _Mode(False, True, ""),
]


def provider_options(card: int, *, capture: bool) -> dict[str, str]:
    return {
        "device_id": str(card),
        "use_tf32": "0",
        # The default picks a convolution algorithm by timing them, which differs from run to run.
        "cudnn_conv_algo_search": "HEURISTIC",
        "enable_cuda_graph": str(int(capture)),
    }


def _broadcasts_weights(model: bytes) -> bool:
    """Whether a MatMul has weights on the left, as an exact convolution does, or a stack of them.

    onnxruntime then sends cuBLAS the address of each row's matrix, from host memory that it goes on
    to reuse. A replay would follow whatever addresses lay there by then.
    """
    graph = read_outline(model).graph
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}  # of the constants
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in ranks:
            ranks[node.output[0]] = ranks[node.input[0]]
        elif node.op_type == "MatMul":
            left, right = node.input
            if left in ranks or ranks.get(right, 0) > 2:
                return True
    return False


class CudaRunner:
    def __init__(self, model: bytes, manifest: Manifest, sizes: Sequence[int], card: int) -> None:
        self.notes: list[str] = []
        self._card = card
        # Only this list refers to device memory, so emptying it decides where that is freed.
        self._held: list[BoundRunner | UnboundRunner] = []
        weakref.finalize(self, cuda_thread.post, card, self._held.clear).atexit = False
        _LOADER.submit(self._load, model, manifest, sizes).result()

    @property
    def session(self) -> Session:
        return self._held[0].session

    def __call__(self, inputs: Tensors) -> Tensors:
        return cuda_thread.call(self._card, lambda: self._held[0](inputs))

    def _load(self, model: bytes, manifest: Manifest, sizes: Sequence[int]) -> None:
        # It warns of plugins that are not needed.
        ort.set_default_logger_severity(_LOG_ERRORS_ONLY)
        cuda_thread.start()
        can_capture = bool(run_shapes(manifest, sizes))
        if can_capture and _broadcasts_weights(model):
            can_capture = False
            self.notes.append(f"{_MODES[0].note}: its products copy addresses from the host.")
        for mode in _MODES:
            if mode.capture and not can_capture:
                continue
            try:
                with cuda_thread.releasing_frames():
                    self._held.append(self._open(model, manifest, sizes, mode))
                self._warm(manifest, sizes, mode.capture)
                return
            except Exception as error:
                cuda_thread.post(self._card, self._held.clear).exception()  # which waits for it
                if mode is _MODES[-1] or isinstance(error, DeviceError) or device_error(error):
                    raise
                self.notes.append(f"{mode.note}: {cuda_words(error)}.")

    def _open(
        self, model: bytes, manifest: Manifest, sizes: Sequence[int], mode: _Mode
    ) -> BoundRunner | UnboundRunner:
        session = open_session(
            model,
            cuda=provider_options(self._card, capture=mode.capture),
            config={"session.disable_cpu_ep_fallback": "0" if mode.cpu_fallback else "1"},
        )
        # A session that asked for CUDA and could not have it runs on the CPU without a word.
        if session.get_providers()[0] != "CUDAExecutionProvider":
            raise DeviceError(
                "onnxruntime could not start its CUDA provider. Reinstall it with its libraries: "
                "pip install --force-reinstall 'onnxruntime-gpu[cuda,cudnn]'"
            )
        if not run_shapes(manifest, sizes):
            return UnboundRunner(session, manifest)
        return BoundRunner(session, manifest, sizes, self._card)

    def _warm(self, manifest: Manifest, sizes: Sequence[int], capture: bool) -> None:
        """Each run is a job of its own, so other models' requests pass between them."""
        # The first run of each size captures it. The largest goes first, so that the memory
        # arena has grown before any capture.
        shapes = sorted(run_shapes(manifest, sizes), key=lambda s: (s[0] * s[1], s), reverse=True)
        runs = [filled_run(manifest, width, size) for width, size in shapes]
        first = [self(rows) for rows in runs]
        # Some kernels, Concat among them, copy from host memory that a later capture may reuse.
        for rows, outputs in zip(runs, first, strict=True):
            if capture and changed_rows(self(rows), outputs).any():
                raise RuntimeError("a replay gives other bits than the first run")
