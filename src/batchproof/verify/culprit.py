"""Finding the first node at which two runs part."""

import numpy as np
import onnx

from batchproof.compiler.analysis.tracing import describe_node, open_traced
from batchproof.runtime.session import run_session
from batchproof.tensors import Array, Tensors, take
from batchproof.trials import Difference

# Name: threads, and whether onnxruntime's optimiser is on. It can hide a fault, and can add one.
FILE_SETTINGS = {
    "1 thread": (1, False),
    "2 threads": (2, False),
    "4 threads, optimiser on": (4, True),
}


def first_differing_node(model: onnx.ModelProto, inputs: Tensors, found: Difference) -> str | None:
    """Run the two batches that hold the changed row, and compare that row node by node."""
    sessions = {
        name: open_traced(model, *FILE_SETTINGS[name])
        for name in {s.name for s, _ in found.plan.sides}
    }
    sides = []
    for setting, batches in found.plan.sides:
        batch = next(batch for batch in batches if found.row in batch)
        values = run_session(sessions[setting.name], take(inputs, batch))
        sides.append((values, int(np.argmax(batch == found.row)), len(batch)))

    from_rows = set(inputs)
    for node in model.graph.node:
        random = found.cause == "randomness"
        if node.op_type in ("Shape", "Size") or not (random or from_rows.intersection(node.input)):
            continue
        from_rows.update(node.output)
        for name in filter(None, node.output):
            ours, theirs = (_views(values[name], place, size) for values, place, size in sides)
            if ours and theirs and not any(_agree(a, b, found) for a in ours for b in theirs):
                return describe_node(node.op_type, node.name, name)
    return None


def _views(value: object, place: int, size: int) -> list[Array]:
    """One row's share of a tensor, for each axis that may count rows; failing that, all of it."""
    if not isinstance(value, np.ndarray) or value.dtype.kind == "O":
        return []
    axes = [axis for axis, length in enumerate(value.shape) if length and length % size == 0]
    return [*(np.split(value, size, axis)[place] for axis in axes), value]


def _agree(ours: Array, theirs: Array, found: Difference) -> bool:
    if ours.size != theirs.size:
        return False
    if found.cause == "row mixing" and found.plan.varied != "neighbours":
        # The batches differ in shape or order, so earlier nodes may differ by rounding alone.
        slack = 1e-4 * float(
            np.abs(ours.astype(np.float64)).max(initial=0, where=np.isfinite(ours))
        )
        return np.allclose(ours.ravel(), theirs.ravel(), rtol=0, atol=slack, equal_nan=True)
    return ours.tobytes() == theirs.tobytes()
