"""A plain, editable form of an ONNX graph, which every stage works on."""

import io
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from batchproof.bundle.manifest import TensorSpec
from batchproof.compiler.onnx_file import LARGE
from batchproof.tensors import Array

OPSET = 18
IR_VERSION = 10
Types = dict[str, np.dtype[Any]]  # by tensor


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""

    def __str__(self) -> str:
        named = f"{self.op} node {self.name!r}"
        return named if self.name else f"the {self.op} node that computes {self.output!r}"

    @property
    def output(self) -> str:
        return self.outputs[0]

    def input(self, index: int) -> str:
        """The name of an input, or "" if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def inner_nodes(self) -> Iterator["Node"]:
        """The nodes in the bodies of an If, Loop or Scan, at any depth."""
        for body in self.attrs.values():
            if isinstance(body, onnx.GraphProto):
                for inner in map(Node.from_proto, body.node):
                    yield inner
                    yield from inner.inner_nodes()

    def reads(self) -> list[str]:
        """Every tensor that the node depends on. A body can read tensors from outside it."""
        return [name for node in (self, *self.inner_nodes()) for name in node.inputs if name]

    @classmethod
    def from_proto(cls, node: onnx.NodeProto) -> "Node":
        attrs = {attr.name: helper.get_attribute_value(attr) for attr in node.attribute}
        domain = "" if node.domain == "ai.onnx" else node.domain
        kept = {
            key: value
            for key, value in attrs.items()
            if not (isinstance(value, list) and not value)
        }
        return cls(node.op_type, list(node.input), list(node.output), kept, node.name, domain)

    def to_proto(self) -> onnx.NodeProto:
        node = helper.make_node(
            self.op, self.inputs, self.outputs, self.name, domain=self.domain or None
        )
        node.attribute.extend(_attribute(key, value) for key, value in sorted(self.attrs.items()))
        return node


@dataclass
class Graph:
    inputs: list[TensorSpec]
    outputs: list[str]
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    # The float64 values of constants that a pass computed, before they were rounded to their type.
    precise: dict[str, Array] = field(default_factory=dict)
    # The text that an output's indices stand for, where the source gave text.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Tensors of shape [rows, 1] that are 0 for a row that may be answered, and what to say if not.
    checks: dict[str, str] = field(default_factory=dict)
    # If the inputs leave an axis open: a short length that the graph takes, and the longest.
    lengths: tuple[int, int] | None = None
    opsets: dict[str, int] = field(default_factory=lambda: {"": OPSET})
    taken: set[str] = field(default_factory=set)

    @property
    def takes_pixels(self) -> bool:
        return all(spec.holds_pixels for spec in self.inputs)

    @property
    def open_axes(self) -> dict[str, int]:
        """For each input with an open length, the axis that has it, counting that of the rows."""
        return {spec.name: spec.shape.index(-1) + 1 for spec in self.inputs if -1 in spec.shape}

    def copy(self) -> "Graph":
        """A copy to edit. Arrays are shared, and never changed in place."""
        nodes = [
            replace(n, inputs=[*n.inputs], outputs=[*n.outputs], attrs={**n.attrs})
            for n in self.nodes
        ]
        return replace(
            self,
            nodes=nodes,
            constants={**self.constants},
            precise={**self.precise},
            checks={**self.checks},
            taken={*self.taken},
        )

    def fresh(self, hint: str) -> str:
        """A tensor name that is not in use."""
        number = len(self.taken)
        while (name := f"{hint}_{number}") in self.taken:
            number += 1
        self.taken.add(name)
        return name

    def add_constant(self, value: Any, hint: str, dtype: Any = None) -> str:
        """Add a constant. Given a `dtype`, the value is rounded to it and also kept in float64."""
        name = self.fresh(hint)
        self.constants[name] = np.asarray(value, dtype, order="C")
        if dtype is not None:
            self.precise[name] = np.asarray(value, np.float64)
        return name

    def wide(self, name: str) -> Array:
        """A constant in float64, as precisely as it is known."""
        return np.asarray(self.precise.get(name, self.constants[name]), np.float64)

    def producer(self, name: str) -> Node | None:
        return next((node for node in self.nodes if name in node.outputs), None)

    def only_reader(self, name: str) -> Node | None:
        """The node that reads a tensor, if nothing else does and it is not an output."""
        readers = [node for node in self.nodes for read in node.reads() if read == name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def skip_identities(self) -> None:
        source: dict[str, str] = {}
        for node in self.nodes:
            node.inputs = [source.get(name, name) for name in node.inputs]
            if node.op == "Identity":
                source[node.output] = node.inputs[0]

    def rename(self, name: str) -> str:
        """Give a computed tensor a fresh name, and leave its own free."""
        new = self.fresh(name)
        for node in self.nodes:
            node.inputs = [new if read == name else read for read in node.inputs]
            node.outputs = [new if made == name else made for made in node.outputs]
        return new

    def replace_node(self, old: Node, *new: Node) -> None:
        index = self.nodes.index(old)
        self.nodes[index : index + 1] = new

    def pruned(self, outputs: Sequence[str] | None = None) -> "Graph":
        """The graph with only what `outputs` need: by default, its outputs and its checks."""
        checks = self.checks if outputs is None else {}
        outputs = list(self.outputs if outputs is None else outputs)
        needed, nodes = {*outputs, *checks}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads())
                nodes.append(node)
        return replace(
            self,
            outputs=outputs,
            checks=checks,
            nodes=nodes[::-1],
            constants={name: value for name, value in self.constants.items() if name in needed},
            precise={name: value for name, value in self.precise.items() if name in needed},
        )

    @property
    def weights(self) -> dict[str, Array]:
        """The constants that are too large to copy lightly."""
        numbers = ((name, x) for name, x in self.constants.items() if x.dtype.kind in "fiub")
        return {name: x for name, x in numbers if x.size > LARGE and x.dtype.isbuiltin == 1}

    def to_model(
        self, outputs: Sequence[TensorSpec] | None = None, *, weightless: bool = False
    ) -> onnx.ModelProto:
        """The graph as ONNX. Without `outputs`, their types are left to the runtime.

        `weightless` makes inputs of the `weights`.
        """
        model, weights = self._without_constants(outputs), self.weights if weightless else {}
        for name, value in self.constants.items():
            if name in weights:
                declared = helper.make_tensor_value_info(name, onnx_type(value.dtype), value.shape)
                model.graph.input.append(declared)
            else:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
        return model

    def to_bytes(self, outputs: Sequence[TensorSpec], metadata: dict[str, str]) -> bytes:
        """The ONNX file, a constant at a time: protobuf would hold four copies of them all."""
        model = self._without_constants(outputs)
        helper.set_model_props(model, metadata)

        def pieces() -> Iterator[onnx.GraphProto]:
            yield graph
            for name, value in self.constants.items():
                yield onnx.GraphProto(initializer=[numpy_helper.from_array(value, name)])

        graph, file = copy(model.graph), io.BytesIO()
        model.ClearField("graph")
        # A message is its fields in any order. The graph's tag and size are those of an empty
        # graph and of a whole number.
        size = onnx.ModelProto(ir_version=sum(piece.ByteSize() for piece in pieces()))
        tag = onnx.ModelProto(graph=onnx.GraphProto()).SerializeToString()[:1]
        file.write(model.SerializeToString() + tag + size.SerializeToString()[1:])
        file.writelines(piece.SerializeToString() for piece in pieces())
        return file.getvalue()

    def _without_constants(self, outputs: Sequence[TensorSpec] | None) -> onnx.ModelProto:
        return helper.make_model(
            helper.make_graph(
                [node.to_proto() for node in self.nodes],
                "batchproof",
                [_declare(spec) for spec in self.inputs],
                [_declare(spec) for spec in outputs]
                if outputs
                else [onnx.ValueInfoProto(name=name) for name in self.outputs],
            ),
            opset_imports=[helper.make_opsetid(*opset) for opset in self.opsets.items()],
            ir_version=IR_VERSION,
            producer_name="batchproof",
        )


def computed_from(inputs: Iterable[str], nodes: Iterable[Node]) -> set[str]:
    """The tensors whose values come from `inputs`, those among them. A shape is not a value."""
    found = set(inputs)
    for node in nodes:
        if node.op not in ("Shape", "Size") and not found.isdisjoint(node.reads()):
            found.update(node.outputs)
    return found


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    """`make_attribute` asks the type of every item of a list, which takes seconds for a forest."""
    if not isinstance(value, list) or len(value) <= 64:
        return helper.make_attribute(name, value)
    made = helper.make_attribute(name, value[:64])
    items: Any = made.ints or made.floats or made.strings or made.tensors
    items.extend(value[64:])
    return made


def _declare(spec: TensorSpec) -> onnx.ValueInfoProto:
    shape = ["batch", *(None if size < 0 else size for size in spec.shape)]
    return helper.make_tensor_value_info(spec.name, onnx_type(spec.dtype), shape)


def merge_repeats(graph: Graph, keep: set[str]) -> Graph:
    """Common subexpression elimination. The tensors in `keep` stay, under their names."""
    first: dict[object, list[str]] = {}
    same: dict[str, str] = {}
    for node in graph.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        key = node.op, repr(node.attrs), len(node.outputs), *node.inputs
        earlier = first.setdefault(key, node.outputs)
        if keep.isdisjoint(node.outputs):
            same |= zip(node.outputs, earlier, strict=True)
    checks: dict[str, str] = {}
    for name, message in graph.checks.items():
        checks.setdefault(same.get(name, name), message)
    graph.checks = checks
    return graph.pruned()
