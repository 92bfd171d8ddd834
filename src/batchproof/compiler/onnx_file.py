"""Reading a user's ONNX file, and what its inputs look like."""

import math
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError, first_line

Shapes = Mapping[str, tuple[int, ...]]

# What one protobuf message can hold, and so one `model.onnx`.
LARGEST_MODEL = 2**31 - 1
# A constant with more values is kept out of protobuf where possible, since that copies freely.
LARGE = 2**14
# What onnxruntime raises for a model that it cannot load, or a row that it cannot run.
RUNTIME_ERRORS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.InvalidProtobuf,
    runtime.NotImplemented,
    runtime.RuntimeException,
)
_NEWEST_IR = 10
_TEXT = onnx.TensorProto.STRING


def read_onnx(path: Path) -> onnx.ModelProto:
    """A valid model with its external data, which must lie inside the model's own folder."""
    try:
        if path.stat().st_size > LARGEST_MODEL:
            raise BatchproofError(f"{path} is over 2 GB, the limit for a model.")
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise BatchproofError(f"{path} is not an ONNX model, or is cut short.")
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise BatchproofError(
            f"The external data of {path} must be whole, in a plain file inside the model's "
            f"folder: {first_line(error)}."
        ) from error
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) > LARGEST_MODEL:
        raise BatchproofError(f"{path} is over 2 GB with its data, the limit for a model.")
    # The IR version says nothing of what a graph computes, and onnxruntime lags behind onnx.
    model.ir_version = _NEWEST_IR
    try:
        onnx.checker.check_model(_with_output_shapes(without_weights(model)))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise BatchproofError(f"{path} is not a valid ONNX model: {first_line(error)}.") from error
    return model


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each large initializer is only declared, as an input."""
    graph, small = model.graph, []
    inputs = {value.name: value for value in graph.input}
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= LARGE:
            small.append(tensor)
        else:
            declared = tensor.name, tensor.data_type, tensor.dims
            inputs[tensor.name] = onnx.helper.make_tensor_value_info(*declared)
    light = onnx.GraphProto(
        name=graph.name,
        node=graph.node,
        input=inputs.values(),
        output=graph.output,
        initializer=small,
        sparse_initializer=graph.sparse_initializer,
        value_info=graph.value_info,
    )
    return onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=light,
    )


def input_specs(
    model: onnx.ModelProto, shapes: Shapes, *, open_length: bool = False
) -> tuple[list[TensorSpec], int | None]:
    """The model's inputs, and the batch size if one is fixed. `shapes` fills open sizes.

    With `open_length`, each input may keep one, as -1.
    """
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    if not inputs:
        raise BatchproofError("The model has no input.")
    if unknown := shapes.keys() - {value.name for value in inputs}:
        raise BatchproofError(f"The model has no input named {unknown.pop()!r}.")
    specs = [_input_spec(value, shapes.get(value.name), open_length) for value in inputs]
    if not any(spec.size for spec in specs):
        raise BatchproofError(
            f"The model's inputs are empty. Give the shape of a row: --shape {specs[0].name}=N"
        )
    fixed_batch = {
        dim.dim_value for value in inputs for dim in value.type.tensor_type.shape.dim[:1]
    }
    sizes = {size for size in fixed_batch if size > 0}
    if len(sizes) > 1:
        raise BatchproofError("Every input must count rows on its first axis, and these differ.")
    return specs, sizes.pop() if sizes else None


def text_inputs(model: onnx.ModelProto) -> set[str]:
    """The inputs that take text. Their specs are those of indices, which stand in for it."""
    return {v.name for v in model.graph.input if v.type.tensor_type.elem_type == _TEXT}


def _input_spec(
    value: onnx.ValueInfoProto, given: tuple[int, ...] | None, open_length: bool
) -> TensorSpec:
    tensor = value.type.tensor_type
    kind = onnx.TensorProto.INT64 if tensor.elem_type == _TEXT else tensor.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind) if kind else None
    if dtype is None or dtype.kind not in "fiub" or not tensor.shape.dim:
        raise BatchproofError(
            f"Input {value.name!r} must hold numbers or text, with rows on its first axis."
        )
    declared = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim[1:]]
    if given is None and declared.count(-1) > open_length:
        example = ",".join(str(size) if size > 0 else "N" for size in declared)
        raise BatchproofError(
            f"Input {value.name!r} has an open size besides the batch. One such size may stay "
            f"open, with --max-length N. Or give the shape of a row: --shape {value.name}={example}"
        )
    if given is not None and (
        len(given) != len(declared) or any(0 < a != b for a, b in zip(declared, given, strict=True))
    ):
        raise BatchproofError(f"A row of {value.name!r} cannot have the shape {list(given)}.")
    return TensorSpec(value.name, dtype.name, given or tuple(declared))


def _with_output_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The checker wants a shape on every output. Runtimes do not, and some exporters omit it."""
    for output in model.graph.output:
        if output.type.HasField("tensor_type") and not output.type.tensor_type.HasField("shape"):
            output.type.tensor_type.shape.SetInParent()
    return model
