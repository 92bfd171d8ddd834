"""Text as numbers, and the encoders of `ai.onnx.ml`, in all their versions, as one kind of lookup.

A text input becomes each value's index among its column's categories. The graph turns that into
the text's place in one vocabulary, so that moving and comparing numbers does what it did to texts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.compiler.ir.graph import Graph, Node, Types
from batchproof.compiler.operators import operator_for
from batchproof.errors import BatchproofError
from batchproof.schema import (
    Schema,
    TableInput,
)
from batchproof.schema.cells import UNSEEN
from batchproof.tensors import Array

ENCODERS = {"CategoryMapper", "LabelEncoder", "OneHotEncoder"}

_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32}
_DEFAULTS = {"O": ("string", "_Unused"), "i": ("int64", -1), "f": ("float", -0.0)}

_STRING = onnx.TensorProto.STRING


@dataclass(frozen=True)
class Lookup:
    keys: Array
    # The value for an unknown key, and then each key's. A one-hot encoder has none.
    values: Array | None = None
    closed: bool = False  # whether an unknown key is an error


def read_lookup(op: str, attrs: Mapping[str, Any], *, from_text: bool) -> Lookup:
    """`from_text` settles the direction of the encoders that work both ways."""
    if op == "OneHotEncoder":
        return Lookup(_listed(op, attrs, "cats"), closed=not attrs.get("zeros", 1))
    if op == "CategoryMapper" or "classes_strings" in attrs:
        texts = as_text(np.array(attrs.get("cats_strings") or attrs.get("classes_strings"), object))
        numbers = np.array(attrs.get("cats_int64s") or range(texts.size), np.int64)
        keys, values = (texts, numbers) if from_text else (numbers, texts)
    else:
        keys, values = _listed(op, attrs, "keys"), _listed(op, attrs, "values")
    if keys.ndim != 1 or keys.shape != values.shape:
        raise BatchproofError(f"The model has a {op} node without a value for each key.")
    name, usual = _DEFAULTS[values.dtype.kind]
    default = np.array([attrs.get(f"default_{name}", usual)], values.dtype)
    if "default_tensor" in attrs:
        default = numpy_helper.to_array(attrs["default_tensor"]).reshape(1).astype(values.dtype)
    return Lookup(keys, np.concatenate([as_text(default), values]))


def as_text(array: Array) -> Array:
    """Strings in any of ONNX's forms as `str` objects. Numbers stay as they are."""
    if array.dtype.kind not in "OSU":
        return array
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in array.flat]
    return np.array(texts, object).reshape(array.shape)


def _listed(op: str, attrs: Mapping[str, Any], role: str) -> Array:
    if f"{role}_tensor" in attrs:
        return as_text(numpy_helper.to_array(attrs[f"{role}_tensor"]))
    for suffix, dtype in _TYPES.items():
        if values := attrs.get(f"{role}_{suffix}"):
            return as_text(np.array(values, dtype))
    raise BatchproofError(f"The model has a {op} node that lists no {role}.")


class _Vocabulary:
    """A number for each text. 0 stands for every text that the model does not know."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def add(self, texts: Iterable[str]) -> Array:
        return integers([self.numbers.setdefault(text, len(self.numbers) + 1) for text in texts])


def replace_encoders(graph: Graph, schema: Schema, types: Types) -> None:
    builder, vocabulary = Builder(graph, np.float32), _Vocabulary()
    nodes, graph.nodes = graph.nodes, []
    feeds_an_encoder = _upstream_of_encoders(nodes)
    texts = _number_inputs(builder, schema, vocabulary, nodes)
    for node in nodes:
        from_text = not texts.isdisjoint(node.reads())
        if node.op in ENCODERS and (from_text or types.get(node.inputs[0]) != np.object_):
            lookup = read_lookup(node.op, node.attrs, from_text=from_text)
            if from_text:
                lookup = replace(lookup, keys=vocabulary.add(lookup.keys))
            gives_text = lookup.values is not None and lookup.values.dtype.kind == "O"
            if lookup.values is not None and gives_text and node.output in feeds_an_encoder:
                lookup = replace(lookup, values=vocabulary.add(lookup.values))
                texts.add(node.output)
            builder.name(_encode(builder, node, lookup, from_text), node.output)
            continue
        if from_text:
            _number_node(graph, node, vocabulary, texts)
        graph.nodes.append(node)
    if given := texts.intersection(graph.outputs):
        raise BatchproofError(f"Cannot export: output {given.pop()!r} is input text. Remove it.")
    graph.inputs = list(schema.inputs)


def _number_inputs(
    builder: Builder, schema: Schema, vocabulary: _Vocabulary, nodes: list[Node]
) -> set[str]:
    """Make the nodes read each text input's numbers, and return those tensors' names."""
    renamed = {}
    if not isinstance(schema, TableInput):
        return set()
    for spec in schema.inputs:
        if spec.name not in schema.text_inputs:
            continue
        # A stretch of the table for each column: first for an unseen text, then its categories.
        parts = [np.append(0, vocabulary.add(c.categories)) for c in schema.columns.of(spec)]
        starts = np.cumsum([0, *map(len, parts[:-1])]).reshape(spec.shape)
        places = Value(builder, spec.name) + integers(starts - UNSEEN)
        renamed[spec.name] = builder.op("Gather", np.concatenate(parts), places).name
    for node in nodes:
        node.inputs = [renamed.get(name, name) for name in node.inputs]
    return set(renamed.values())


def _number_node(graph: Graph, node: Node, vocabulary: _Vocabulary, texts: set[str]) -> None:
    """Make a node that moves or compares texts do so to their numbers."""
    if node.op == "Cast" and node.attrs["to"] == _STRING:
        node.op, node.attrs = "Identity", {}
    if operator_for(node).moves or node.op == "Where":
        texts.update(node.outputs)
    elif node.op not in ("Equal", "Shape", "Size"):
        raise BatchproofError(
            f"Cannot export: {node} works on text, and text can only be a category, as in "
            "OneHotEncoder and OrdinalEncoder. Move that step out of the model."
        )
    for index, name in enumerate(node.inputs):
        value = graph.constants.get(name)
        if value is not None and value.dtype.kind in "OSU":
            numbers = vocabulary.add(as_text(value).flat).reshape(value.shape)
            node.inputs[index] = graph.add_constant(numbers, "texts")


def _encode(builder: Builder, node: Node, lookup: Lookup, from_text: bool) -> Value:
    x, keys = Value(builder, node.inputs[0]), lookup.keys
    if lookup.values is None:
        hot = _matches(x.cast(np.int64), keys).cast(np.float32)
        if not lookup.closed:
            return hot
        # An unknown value fails here as it does in the source: as an index out of range.
        unknown = (1.0 - hot.reduce("ReduceMax", [-1])).cast(np.int64)
        one = builder.op("Gather", np.ones(1), unknown)
        builder.graph.nodes[-1].name = node.name
        return hot * one
    if from_text:
        # The table ends in a default, which every number past the last key takes.
        places = np.zeros(keys.max() + 2, np.int64)
        places[keys] = 1 + np.arange(len(keys))
        last = integers(np.array(len(places) - 1))
        table = builder.graph.add_constant(lookup.values[places], "values")
        return Value(builder, table).op("Gather", x.op("Less", last).op("Where", x, last))
    values = Value(builder, builder.graph.add_constant(lookup.values, "values"))
    # ArgMax gives the first of equal values, so with no match it gives place 0: the default's.
    found = _matches(x, np.append(keys[:1], keys))
    weights = np.minimum(np.arange(len(keys) + 1), 1.0)
    return values.op("Gather", found.op("Where", weights, 0.0).op("ArgMax", axis=-1, keepdims=0))


def _matches(x: Value, keys: Array) -> Value:
    """Whether each value is each key, along a new last axis. NaN matches NaN."""
    keys = keys.astype(np.int64) if keys.dtype.kind == "i" else keys
    x = (x.cast(np.int64) if keys.dtype.kind == "i" else x).op("Unsqueeze", integers([-1]))
    found = x.op("Equal", Value(x.builder, x.builder.graph.add_constant(keys, "keys")))
    if np.isnan(keys).any():
        return x.op("IsNaN").op("And", np.isnan(keys)).op("Or", found)
    return found


def _upstream_of_encoders(nodes: list[Node]) -> set[str]:
    needed: set[str] = set()
    for node in reversed(nodes):
        if node.op in ENCODERS or needed.intersection(node.outputs):
            needed.update(node.inputs)
    return needed
