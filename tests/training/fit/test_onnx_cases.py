"""The norm cases that `onnx.backend.test` generates, through the trainer's formula and export."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.pipeline import compile_model
from batchproof_training.fit.norms import OVER_BATCH, OVER_ROW, Moments, moments, normalise

with warnings.catch_warnings(action="ignore"):
    from onnx.backend.test.case import node as generated
    from onnx.backend.test.case.node import batch_normalization, layernormalization  # noqa: F401


def cases(op):
    found = [c for c in generated._NodeTestCases if [n.op_type for n in c.model.graph.node] == [op]]
    assert len(found) >= 4
    return [pytest.param(case, id=case.name) for case in found]


def parts(case):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}, inputs, outputs[0]


def exported(case, arithmetic):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    _, (x, *weights), _ = parts(case)
    names = [value.name for value in model.graph.input]
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, names[1:]))
    del model.graph.output[1:]
    rows = {names[0]: x}
    graph = compile_model(model, arithmetic=arithmetic, rows=rows).lowered.graph
    return run_graph(graph, rows, 9)[model.graph.output[0].name]


@pytest.mark.parametrize("case", cases("BatchNormalization"))
def test_batch_norm(case):
    attributes, (x, gamma, beta, mean, variance), expected = parts(case)
    columns = np.moveaxis(x, 1, -1).reshape(-1, len(gamma))
    by = (
        moments(columns, OVER_BATCH) if attributes.get("training_mode") else Moments(mean, variance)
    )
    ours = normalise(columns, by, attributes.get("epsilon", 1e-5)) * gamma + beta
    np.testing.assert_allclose(ours.ravel(), np.moveaxis(expected, 1, -1).ravel(), atol=1e-5)
    for arithmetic in ("exact", "float32"):
        np.testing.assert_allclose(exported(case, arithmetic), expected, atol=1e-5)


@pytest.mark.parametrize("case", cases("LayerNormalization"))
def test_layer_norm(case):
    attributes, (x, gamma, beta), expected = parts(case)
    rows = x.reshape(-1, gamma.size)
    normal = normalise(rows, moments(rows, OVER_ROW), attributes.get("epsilon", 1e-5))
    np.testing.assert_allclose(normal.reshape(x.shape) * gamma + beta, expected, atol=1e-5)
    if gamma.ndim < x.ndim:  # Otherwise it averages over the batch, which export refuses.
        for arithmetic in ("exact", "float32"):
            np.testing.assert_allclose(exported(case, arithmetic), expected, atol=1e-5)
