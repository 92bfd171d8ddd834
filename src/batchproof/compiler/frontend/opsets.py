"""Bringing a model to the opset that export works in, or as near as its nodes allow."""

import onnx
import onnx.inliner
from onnx import version_converter

from batchproof.compiler.ir.graph import OPSET, Graph, Node, Types, onnx_type
from batchproof.errors import BatchproofError, first_line

BY_DEFINITION = {"Attention", "Celu", "Mish", "RotaryEmbedding", "Swish", "ThresholdedRelu"}
# Operators whose meaning changed at an opset above ours, with no change in their signature.
_CHANGED_AT = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21, "Pad": 19, "Resize": 19}


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if opsets_of(model).get("", OPSET) < OPSET:
            model = version_converter.convert_version(model, OPSET)
    except Exception as error:  # The converter raises from C++, under several types.
        raise BatchproofError(
            f"Cannot convert the model to opset {OPSET}: {first_line(error)}. "
            f"Export it again with opset {OPSET} or newer."
        ) from error
    return _spelled_out(model)


def _spelled_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace composite operators with the bodies that ONNX defines them by."""
    found = [("", op) for op in sorted(BY_DEFINITION & {node.op_type for node in model.graph.node})]
    if not found:
        return model
    try:
        typed = onnx.shape_inference.infer_shapes(model)
        return onnx.inliner.inline_selected_functions(typed, found, inline_schema_functions=True)
    except Exception:  # They stay whole, and have no exact form.
        return model


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}


def lower_opsets(graph: Graph, types: Types) -> None:
    domains = {"", *(n.domain for node in graph.nodes for n in (node, *node.inner_nodes()))}
    graph.opsets = {name: version for name, version in graph.opsets.items() if name in domains}
    graph.opsets[""] = max((_lowest_opset(graph, n, types) for n in graph.nodes), default=OPSET)


def _lowest_opset(graph: Graph, node: Node, types: Types) -> int:
    """The oldest opset from ours up that can spell the node. Runtimes cover old ones best."""
    source = graph.opsets[""]
    if any(node.inner_nodes()) or node.op.endswith("uantizeLinear"):
        return source
    if node.domain:
        return OPSET
    if node.op == "Cast":  # These only concern 8-bit floats.
        node.attrs = {"to": node.attrs["to"]}
    plain = node.op in ("Pad", "Resize") and not {b"wrap", b"half_pixel_symmetric"}.intersection(
        value for value in node.attrs.values() if isinstance(value, bytes)
    )
    for version in range(OPSET if plain else min(source, _CHANGED_AT.get(node.op, OPSET)), source):
        if onnx.defs.has(node.op, version):
            schema = onnx.defs.get_schema(node.op, version)
            if (
                node.attrs.keys() <= schema.attributes.keys()
                and len(node.inputs) <= schema.max_input
                and _takes_types(schema, node, types)
            ):
                return version
    return source


def _takes_types(schema: onnx.defs.OpSchema, node: Node, types: Types) -> bool:
    ends = (
        *zip(node.inputs, schema.inputs, strict=False),
        *zip(node.outputs, schema.outputs, strict=False),
    )
    return all(
        f"tensor({onnx.TensorProto.DataType.Name(onnx_type(types[name])).lower()})" in formal.types
        for name, formal in ends
        if name in types
    )
