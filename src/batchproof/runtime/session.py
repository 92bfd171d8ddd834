"""onnxruntime sessions, with the settings that keep bits repeatable."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnxruntime as ort

from batchproof.tensors import Tensors

Session: TypeAlias = ort.InferenceSession

_FATAL = 4


def open_session(
    model: bytes,
    *,
    threads: int = 1,
    optimise: bool = False,
    cuda: Mapping[str, Any] | None = None,
    config: Mapping[str, str] | None = None,
) -> Session:
    """A session on the CPU or, given the CUDA provider's options, on a GPU."""
    options = ort.SessionOptions()
    # The optimiser rewrites float64 arithmetic, so what is served runs exactly as it is written.
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimise else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.use_deterministic_compute = True
    # Failures arrive as exceptions. onnxruntime's own log would repeat them, with users' values.
    options.log_severity_level = _FATAL
    # An idle thread that spins takes a core from the event loop.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    providers = [("CUDAExecutionProvider", dict(cuda))] if cuda else ["CPUExecutionProvider"]
    return Session(model, options, providers=providers, enable_fallback=False)


def run_session(session: Session, inputs: Tensors, names: Sequence[str] = ()) -> Tensors:
    """The outputs in `names`, or all of them."""
    names = names or [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
