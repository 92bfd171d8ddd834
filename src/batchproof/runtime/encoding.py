"""The few pieces of ONNX's file format that the engine needs, since serving has no `onnx` package.

A message is its fields one after another, and the field numbers are those of onnx.proto.
"""

from collections.abc import Sequence

from batchproof.bundle.manifest import TensorSpec
from batchproof.tensors import Tensors

# An operator, its output, and then its inputs.
Node = tuple[str, ...]

_IR_VERSION, _OPSET = 10, 18
_TYPES = {"int64": 7, "float64": 11}


def encode_model(
    nodes: Sequence[Node],
    constants: Tensors,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> bytes:
    """A model whose nodes have no attributes."""
    graph = [_field(2, "graph")]
    for op, output, *sources in nodes:
        wires = b"".join(_field(1, source) for source in sources) + _field(2, output)
        graph.append(_field(1, wires + _field(4, op)))
    for name, array in constants.items():
        layout = b"".join(_field(1, n) for n in array.shape) + _field(2, _TYPES[array.dtype.name])
        graph.append(_field(5, layout + _field(8, name) + _field(9, array.tobytes())))
    graph += [_field(11, _value_info(spec)) for spec in inputs]
    graph += [_field(12, _value_info(spec)) for spec in outputs]
    return _field(1, _IR_VERSION) + _field(7, b"".join(graph)) + _field(8, _field(2, _OPSET))


def may_hold(model: bytes, op: str) -> bool:
    """True for every model with such a node, and for any whose weights happen to spell one."""
    return _field(4, op) in model


def _value_info(spec: TensorSpec) -> bytes:
    axes = [_field(2, "batch"), *(_field(1, length) for length in spec.shape)]
    tensor = _field(1, _TYPES[spec.dtype]) + _field(2, b"".join(_field(1, axis) for axis in axes))
    return _field(1, spec.name) + _field(2, _field(1, tensor))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    rest, low = divmod(value, 128)
    return bytes([low | 128]) + _varint(rest) if rest else bytes([low])
