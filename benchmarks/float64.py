"""An exact bundle that also gives every float64 value that it computes for a row.

The cast to float32 hides nearly every difference between two machines, and each rounding to a grid
hides most of those before it. So machines are compared on all the values in between.
"""

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from batchproof.bundle.folder import MODEL, Bundle, sha256
from batchproof.bundle.manifest import Probe, TensorSpec
from batchproof.compiler.analysis.file_trials import open_traced
from batchproof.runtime.session import open_session, run_session
from batchproof.tensors import Tensors, take

# A row now gives a hundred tensors or more, and a GPU keeps a buffer for each.
_RUN_ROWS = 16


def widened(bundle: Bundle) -> Bundle:
    """A copy in memory, whose probe holds the float64 values that this CPU gives."""
    manifest, model = bundle.manifest, onnx.load_from_string(bundle.read(MODEL))
    rows, _ = manifest.probe_rows()
    names = _show(model, _float64_by_row(model, rows))
    content = model.SerializeToString()
    values = run_session(open_session(content), rows)
    added = (TensorSpec(name, "float64", values[name].shape[1:]) for name in names)
    recorded = manifest.probe.outputs | {name: values[name].tobytes() for name in names}
    manifest = msgspec.structs.replace(
        manifest,
        run_rows=min(manifest.run_rows, _RUN_ROWS),
        outputs=(*manifest.outputs, *added),
        probe=Probe(manifest.probe.inputs, recorded),
        files=manifest.files | {MODEL: sha256(content)},
    )
    return Bundle(bundle.path, manifest, {**bundle.in_memory().held, MODEL: content})


def _float64_by_row(model: onnx.ModelProto, rows: Tensors) -> list[str]:
    traced = open_traced(model)
    one, two = (run_session(traced, take(rows, [0] * count)) for count in (1, 2))
    return [
        name
        for name, value in one.items()
        if value.dtype == np.float64
        and value.shape[:1] == (1,)
        and two[name].shape == (2, *value.shape[1:])
    ]


def _show(model: onnx.ModelProto, names: list[str]) -> list[str]:
    """Make outputs of these tensors. -0, NaN and subnormals, on which kernels differ, read as 0."""
    graph = model.graph
    for name, value in ("shown/least", np.finfo(np.float64).tiny), ("shown/zero", 0.0):
        graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    shown = [f"{name}/shown" for name in names]
    for name, output in zip(names, shown, strict=True):
        size, normal = f"{output}/size", f"{output}/normal"
        graph.node.append(helper.make_node("Abs", [name], [size]))
        graph.node.append(helper.make_node("Less", ["shown/least", size], [normal]))
        graph.node.append(helper.make_node("Where", [normal, name, "shown/zero"], [output]))
        graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.DOUBLE, None))
    return shown
