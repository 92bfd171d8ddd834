"""Steps that have no rule here. skl2onnx converts each alone, and its nodes join our graph.

It drops the settings that it does not know, so only the comparison with the original vouches for
such a step.
"""

import warnings
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.frontend.estimators.rules import (
    ANY,
    MODELS,
    OTHERS,
    TRANSFORMS,
    Scores,
    rule,
    run,
)
from batchproof.compiler.frontend.estimators.symbolic import Feature, Features, columns_of
from batchproof.compiler.frontend.opsets import opsets_of, upgraded
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.forest import ML, ML_OPSET
from batchproof.compiler.ir.graph import OPSET, Node
from batchproof.errors import BatchproofError, first_line


@rule(TRANSFORMS, OTHERS, ANY)
def convert_transformer(step: Any, features: Features) -> list[Feature]:
    width = run(step, "transform", features.sample).shape[1]
    *_, result = _convert(step, features).values()
    return columns_of(result.cast(np.float64), width, approximate=True)


@rule(MODELS, OTHERS, ANY)
def convert_model(model: Any, features: Features) -> Scores:
    classes = getattr(model, "classes_", None)
    has_probabilities = classes is not None and hasattr(model, "predict_proba")
    outputs = _convert(model, features, {"zipmap": False} if has_probabilities else None)
    *_, last = outputs.values()
    if len(outputs) == 1:
        return Scores(values=last.cast(np.float64))
    if (
        classes is None
        or np.ndim(classes[0])
        or np.ndim(run(model, "predict", features.sample)) > 1
    ):
        return Scores(others=outputs)
    if not has_probabilities:
        return Scores(margins=_margins(last, len(classes)))
    margins = None
    if features.calibrated and hasattr(model, "decision_function"):
        *_, raw = _convert(model, features, {"zipmap": False, "raw_scores": True}).values()
        margins = _margins(raw, len(classes))
    return Scores(probabilities=last.cast(np.float64), margins=margins)


def _margins(scores: Value, classes: int) -> Value:
    scores = scores.cast(np.float64)
    return formulas.column(scores, 1) if classes == 2 else scores


def insert(model: onnx.ModelProto, x: Value) -> dict[str, Value]:
    """Add a model of one input to the graph of `x`, and return its outputs by their own names."""
    graph, model = x.builder.graph, upgraded(model)
    names = [output.name for output in model.graph.output]
    inner = onnx.compose.add_prefix(model, f"{graph.fresh('step')}/").graph
    (given,) = inner.input
    x.builder.name(x.op("Cast", to=given.type.tensor_type.elem_type), given.name)
    graph.nodes.extend(map(Node.from_proto, inner.node))
    graph.constants |= {tensor.name: numpy_helper.to_array(tensor) for tensor in inner.initializer}
    for domain, version in opsets_of(model).items():
        graph.opsets[domain] = max(version, graph.opsets.get(domain, 0))
    return {name: Value(x.builder, y.name) for name, y in zip(names, inner.output, strict=True)}


def _convert(step: Any, features: Features, options: Any = None) -> dict[str, Value]:
    """In float64, unless the step compares in float32 or its converter has nothing else."""
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

    has_trees = hasattr(step, "tree_") or hasattr(step, "estimators_")
    for column in features.columns:  # Its trees lose their rule for a missing value.
        if has_trees and column.source and not column.imputed:
            column.source.needs_value = True
    problem: Exception | None = None
    for kind in [FloatTensorType] if has_trees else [DoubleTensorType, FloatTensorType]:
        try:
            model = _to_onnx(step, kind([None, len(features)]), options)
        except Exception as error:  # Each of its converters has its own.
            problem = error
        else:
            return insert(model, features.numbers())
    assert problem
    raise BatchproofError(
        f"Cannot export a {type(step).__name__}: there is no rule for it, and skl2onnx cannot "
        f"convert it ({first_line(problem)})."
    ) from problem


def _to_onnx(step: Any, input_type: Any, options: Any) -> onnx.ModelProto:
    import skl2onnx

    with warnings.catch_warnings(action="ignore"):
        model: onnx.ModelProto = skl2onnx.convert_sklearn(
            step,
            "step",
            [("input", input_type)],
            options=options,
            target_opset={"": OPSET, ML: ML_OPSET},
        )
    # Some of its converters mix float32 constants into a float64 graph.
    onnx.shape_inference.infer_shapes(model, check_type=True)
    bodies = any(part.HasField("g") for node in model.graph.node for part in node.attribute)
    if bodies and input_type.to_onnx_type().tensor_type.elem_type == onnx.TensorProto.DOUBLE:
        raise TypeError("export runs a loop only in float32")
    if upgraded(model).functions:
        raise TypeError("it writes functions that cannot be inlined")
    return model
