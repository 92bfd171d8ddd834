"""The part of running a model that only a GPU needs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort

from batchproof.bundle.manifest import Manifest
from batchproof.errors import DeviceError, first_line
from batchproof.runtime.binding import BoundRunner
from batchproof.runtime.diagnosis import device_error
from batchproof.runtime.session import open_session
from batchproof.tensors import Tensors, changed_rows, count_rows, take

# onnxruntime keeps a captured graph with the thread that captured it, and an allocation on any
# other thread breaks a capture. So one thread does all CUDA work, for every model.
_THREAD = ThreadPoolExecutor(1, thread_name_prefix="cuda")

_ERRORS = 3

# (capture a CUDA graph, allow nodes on the CPU), best first, and what each step down means.
_MODES = [(True, False), (False, False), (False, True)]
_NOTES = [
    "The model cannot be captured as a CUDA graph, and runs uncaptured",
    "Some of the model's nodes have no CUDA kernel, and run on the CPU",
]


def provider_options(card: int, *, capture: bool) -> dict[str, str]:
    return {
        "device_id": str(card),
        "use_tf32": "0",
        # The default picks a convolution algorithm by timing them, which differs from run to run.
        "cudnn_conv_algo_search": "HEURISTIC",
        "enable_cuda_graph": str(int(capture)),
    }


class CudaRunner:
    def __init__(self, model: bytes, manifest: Manifest, sizes: Sequence[int], card: int) -> None:
        self.notes: list[str] = []
        ort.set_default_logger_severity(_ERRORS)  # It warns of plugins that are not needed.
        for step, (capture, mixed) in enumerate(_MODES):
            try:
                _THREAD.submit(self._open, model, manifest, sizes, card, capture, mixed).result()
                return
            except Exception as error:
                if step == len(_NOTES) or isinstance(error, DeviceError) or device_error(error):
                    raise
                self.notes.append(f"{_NOTES[step]}: {first_line(error)}.")

    def __call__(self, inputs: Tensors) -> Tensors:
        return _THREAD.submit(self._runner, inputs).result()

    def _open(
        self,
        model: bytes,
        manifest: Manifest,
        sizes: Sequence[int],
        card: int,
        capture: bool,
        mixed: bool,
    ) -> None:
        self.session = open_session(
            model,
            cuda=provider_options(card, capture=capture),
            config={"session.disable_cpu_ep_fallback": str(int(not mixed))},
        )
        # A session that asked for CUDA and could not have it runs on the CPU without a word.
        if self.session.get_providers()[0] != "CUDAExecutionProvider":
            raise DeviceError(
                "onnxruntime could not start its CUDA provider. Reinstall it with its libraries: "
                "pip install --force-reinstall 'onnxruntime-gpu[cuda,cudnn]'"
            )
        self._runner = BoundRunner(self.session, manifest, sizes, card)
        # The first run of each size captures it. The largest goes first, so that the memory
        # arena has grown before any capture.
        probe, _ = manifest.probe_rows()
        runs = [take(probe, np.arange(size) % count_rows(probe)) for size in sorted(sizes)[::-1]]
        first = [self._runner(rows) for rows in runs]
        # Some kernels, Concat among them, copy from host memory that a later capture may reuse.
        for rows, outputs in zip(runs, first, strict=True):
            if capture and changed_rows(self._runner(rows), outputs).any():
                raise RuntimeError("a replay gives other bits than the first run")
