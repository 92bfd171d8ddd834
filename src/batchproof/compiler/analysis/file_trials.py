"""Trials of an ONNX file in plain onnxruntime, and the first node at which two runs differ."""

from functools import partial

import numpy as np
import onnx

from batchproof.compiler.ir.graph import Node, computed_from
from batchproof.runtime.session import Session, open_session, run_session
from batchproof.tensors import Array, Tensors, count_rows, take
from batchproof.trials import Difference, Setting, one_at_a_time

# Name: threads, and whether onnxruntime's optimiser is on. It can hide a fault, and can add one.
FILE_SETTINGS = {
    "1 thread": (1, False),
    "2 threads": (2, False),
    "4 threads, optimiser on": (4, True),
}


def open_traced(model: onnx.ModelProto, threads: int = 1, optimise: bool = False) -> Session:
    """A session whose outputs are all of the graph's tensors."""
    outputs = model.graph.output
    declared, known = len(outputs), {output.name for output in outputs}
    names = [name for node in model.graph.node for name in node.output if name]
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    try:
        return open_session(model.SerializeToString(), threads=threads, optimise=optimise)
    finally:
        del outputs[declared:]


def file_setting(model: onnx.ModelProto, name: str) -> Setting:
    threads, optimise = FILE_SETTINGS[name]
    session = open_session(model.SerializeToString(), threads=threads, optimise=optimise)
    return one_at_a_time(name, partial(_flat, session))


def _flat(session: Session, inputs: Tensors) -> Tensors:
    outputs = rows_first(session, inputs)
    return {name: array.reshape(len(array), -1) for name, array in outputs.items()}


def rows_first(session: Session, inputs: Tensors) -> Tensors:
    """The outputs as numeric arrays with a row for each input row."""
    rows, outputs = count_rows(inputs), {}
    for name, value in run_session(session, inputs).items():
        if isinstance(value, list):  # ZipMap's list of maps
            value = np.array(
                [list(item.values()) if isinstance(item, dict) else item for item in value]
            )
        if value.dtype.kind == "O":
            value = value.astype("U64").reshape(rows, -1).view(np.uint32)
        axes = [axis for axis, length in enumerate(value.shape) if length == rows]
        # An output that has no rows belongs to all of them.
        outputs[name] = np.moveaxis(value, axes[0], 0) if axes else np.stack([value] * rows)
    return outputs


def first_differing_node(model: onnx.ModelProto, inputs: Tensors, found: Difference) -> str | None:
    """Run the two batches that hold the changed row, and compare that row node by node."""
    names = {setting.name for setting, _ in found.plan.sides}
    sessions = {name: open_traced(model, *FILE_SETTINGS[name]) for name in names}
    sides = []
    for setting, batches in found.plan.sides:
        batch = next(batch for batch in batches if found.row in batch)
        values = run_session(sessions[setting.name], take(inputs, batch))
        sides.append((values, int(np.argmax(batch == found.row)), len(batch)))

    nodes = list(map(Node.from_proto, model.graph.node))
    from_rows = computed_from(inputs, nodes)
    for node in nodes:
        may_be_random = found.cause == "randomness" and node.op not in ("Shape", "Size")
        for name in node.outputs:
            if name and (name in from_rows or may_be_random):
                ours, theirs = (_views(values[name], place, size) for values, place, size in sides)
                if ours and theirs and not any(_agree(a, b, found) for a in ours for b in theirs):
                    return str(node)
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
        size = float(np.abs(ours.astype(np.float64)).max(initial=0, where=np.isfinite(ours)))
        return np.allclose(ours.ravel(), theirs.ravel(), rtol=0, atol=1e-4 * size, equal_nan=True)
    return ours.tobytes() == theirs.tobytes()
