"""What an ONNX graph says of its columns: their categories, ranges and missing values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from batchproof.bundle.manifest import Column, Table, TensorSpec
from batchproof.compiler.frontend.column_tags import Tags, follow, input_tags, mixed
from batchproof.compiler.frontend.encoders import ENCODERS, as_text, read_lookup
from batchproof.compiler.ir.graph import Node, computed_from
from batchproof.compiler.onnx_file import text_inputs
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind
from batchproof.errors import BatchproofError
from batchproof.schema.names import position_names
from batchproof.tensors import Array

MOST_COLUMNS = 2**16

# Flags for what has happened to a value on its way: a missing one was filled, or any was changed.
_FILLED, _CHANGED = 1, 2
_KEEP_NAN = {onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.STRING}


@dataclass
class _Usage:
    """What the graph does with one column."""

    text: bool
    keys: list[Any] = field(default_factory=list)
    markers: list[Any] = field(default_factory=list)  # values that an imputer replaces
    closed: bool = False
    index_into: int = 0
    own_embedding: bool = False
    handles_nan: bool = False
    spreads_nan: bool = False
    tests: set[bytes] = field(default_factory=set)  # how trees branch on it


def find_table(
    model: onnx.ModelProto,
    specs: Sequence[TensorSpec],
    fixed_batch: int | None,
    *,
    always: bool = False,
) -> Table | None:
    """The model's columns, if it treats any as a table's or `always` is set."""
    texts = text_inputs(model)
    if (width := sum(spec.size for spec in specs)) > MOST_COLUMNS:
        if always or texts:
            raise BatchproofError(f"A table has at most {MOST_COLUMNS:,} columns, not {width:,}.")
        return None
    uses = _Trace(model, specs, fixed_batch or 1).uses
    named = width == len(specs) > 1
    tabular = any(
        use.text or use.keys or use.own_embedding or (use.handles_nan and not use.spreads_nan)
        for use in uses
    )
    if not (always or named or tabular):
        return None
    dtypes = [np.dtype(spec.dtype) for spec in specs for _ in range(spec.size)]
    columns = tuple(map(_column, position_names(specs), uses, dtypes))
    return Table(columns, "", (), (), imported=True, named=named)


def _column(name: str, use: _Usage, dtype: np.dtype[Any]) -> Column:
    if use.text and not use.keys:
        raise BatchproofError(
            f"The text of {name!r} reaches no encoder, and a model can take text only as "
            "categories or through a tokenizer. Encode it in the model, or remove the input."
        )
    if use.text:
        return Column(name, "text", tuple(dict.fromkeys(use.keys)), closed=use.closed)
    keys = [key for key in use.keys + use.markers if np.isfinite(key)] if use.keys else []
    codes = [
        str(int(k)) if k == int(k) else str(k) for k in keys if dtype.kind == "f" or k == int(k)
    ]
    return Column(
        name,
        "code" if codes else "number",
        tuple(dict.fromkeys(codes)),
        missing=dtype.kind == "f" and not use.spreads_nan,
        closed=use.closed and bool(codes),
        index_into=use.index_into,
        whole=use.tests == {b"BRANCH_EQ"},
    )


class _Trace:
    def __init__(self, model: onnx.ModelProto, specs: Sequence[TensorSpec], rows: int) -> None:
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._tagged = input_tags(specs, rows)
        nodes = list(map(Node.from_proto, model.graph.node))
        self._from_rows = computed_from((spec.name for spec in specs), nodes)
        self._nan_tests: dict[str, str] = {}
        texts = text_inputs(model)
        self.uses = [_Usage(spec.name in texts) for spec in specs for _ in range(spec.size)]
        for node in nodes:
            if node.op == "Constant" and "value" in node.attrs:
                self._constants[node.output] = node.attrs["value"]
            elif node.output in self._from_rows and self._tagged.keys() & node.reads():
                self._follow(node)
        for output in model.graph.output:
            self._compute_with(output.name)

    def _follow(self, node: Node) -> None:
        op, attrs, first, output = node.op, node.attrs, node.inputs[0], node.output
        x = self._tagged.get(first)
        operator = operator_for(node)
        varying = [name for name in node.inputs if name in self._from_rows]
        linear = len(varying) == 1 and operator.is_linear_in(node, varying)
        rescales = linear and operator.kind is Kind.ELEMENTWISE
        if operator.moves:
            self._move(node)
        elif op == "Where":
            self._choose(node)
        elif op in ENCODERS and x:
            self._look_up(op, attrs, x)
        elif op == "Equal" and (texts := self._text_constant(node)):
            for name in self._tagged.keys() & node.inputs:
                for use in self._columns(self._tagged[name]):
                    use.keys += texts
        elif op == "Cast" and x:
            if attrs["to"] not in _KEEP_NAN:
                self._compute_with(first)
            to_bool = attrs["to"] == onnx.TensorProto.BOOL
            self._tagged[output] = x.flagged(_CHANGED) if to_bool else x
        elif op == "Imputer" and x:
            whole = "imputed_value_int64s" in attrs
            marker = attrs.get("replaced_value_int64" if whole else "replaced_value_float", 0)
            for use in self._columns(x, without=_CHANGED):
                use.markers.append(marker)
            if np.isnan(marker):
                self._handle_nan(x)
                x = x.flagged(_FILLED)
            self._tagged[output] = x
        elif (op == "IsNaN" or op.startswith("TreeEnsemble")) and x:
            self._handle_nan(x)
            self._nan_tests[output] = first
            self._note_branches(attrs, x)
        elif rescales:  # NaN stays NaN, in its own column.
            self._tagged[output] = self._followed(node)[output].flagged(_CHANGED)
        else:
            for name in node.reads():
                self._compute_with(name)

    def _note_branches(self, attrs: dict[str, Any], x: Tags) -> None:
        """A column that trees only test for being one whole number or another holds codes."""
        tags, columns = x.tags[0].ravel(), x.columns[0].ravel()
        keys = ("nodes_featureids", "nodes_modes", "nodes_values")
        if x.placed and all(key in attrs for key in keys):
            for feature, mode, value in set(zip(*(attrs[key] for key in keys), strict=False)):
                if mode != b"LEAF" and 0 <= feature < len(tags) and tags[feature]:
                    plain = float(value).is_integer() and not tags[feature] & _CHANGED
                    self.uses[columns[feature]].tests.add(mode if plain else b"")

    def _followed(self, node: Node) -> dict[str, Tags]:
        return follow(node, self._tagged, self._constant, self._opsets)

    def _constant(self, name: str) -> Array | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def _move(self, node: Node) -> None:
        data = operator_for(node).data_inputs(node)
        for name in node.inputs:
            if name not in data:
                self._compute_with(name)
        index = self._tagged.get(node.input(1)) if node.op == "Gather" else None
        if index and index.placed and data[0] in self._constants:
            size = self._constants[data[0]].dims[node.attrs.get("axis", 0)]
            uses = self._columns(index, without=_CHANGED)
            for use in uses:
                use.index_into = min(size, use.index_into or size)
                use.own_embedding |= len(uses) == 1
        if self._tagged.keys() & data:
            self._tagged |= self._followed(node)

    def _choose(self, node: Node) -> None:
        (condition, chosen, other), output = node.inputs, node.output
        parts = [self._tagged[chosen].flagged(_CHANGED)] if chosen in self._tagged else []
        fills = self._nan_tests.get(condition) == other
        if x := self._tagged.get(other):
            parts.append(x.flagged(_FILLED if fills else _CHANGED))
        if parts:
            # Anything else may broadcast the values to other places.
            imputes = len(parts) == 1 and (fills or self._is_text(parts[0]))
            self._tagged[output] = parts[0] if imputes else mixed(parts)

    def _look_up(self, op: str, attrs: dict[str, Any], x: Tags) -> None:
        text = self._is_text(x)
        lookup = read_lookup(op, attrs, from_text=text)
        if text == (lookup.keys.dtype.kind == "O") and (text or x.placed):
            for use in self._columns(x, without=0 if text else _CHANGED):
                use.keys += list(lookup.keys)
                use.closed |= lookup.closed
        if lookup.keys.dtype.kind == "f" and np.isnan(lookup.keys).any():
            self._handle_nan(x)
        else:
            for use in self._columns(x, without=_FILLED):
                use.spreads_nan = True

    def _handle_nan(self, x: Tags) -> None:
        for use in self._columns(x):
            use.handles_nan = True

    def _compute_with(self, name: str) -> None:
        if name in self._tagged:
            for use in self._columns(self._tagged[name], without=_FILLED):
                use.spreads_nan = True

    def _columns(self, x: Tags, without: int = 0) -> list[_Usage]:
        columns = np.unique(x.columns[(x.tags & without) == 0])
        return [self.uses[column] for column in columns if column >= 0]

    def _is_text(self, x: Tags) -> bool:
        return any(use.text for use in self._columns(x))

    def _text_constant(self, node: Node) -> list[str]:
        constants = [self._constants[name] for name in node.inputs if name in self._constants]
        texts = [c for c in constants if c.data_type == onnx.TensorProto.STRING]
        return [text for c in texts for text in as_text(numpy_helper.to_array(c)).flat]
