"""Following a table's columns through a graph.

Each input value is replaced by a tag that names its column, and nodes that move values are run on
the tags. Values that come from no column have the tag 0.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx.reference import ReferenceEvaluator

from batchproof.bundle.manifest import TensorSpec
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind
from batchproof.tensors import Array

# A tag is this times the column's number, from 1. The bits below are left for flags.
_STEP = 4
# The value of a tensor that does not come from the rows, or None if it is not known.
Constants = Callable[[str], Array | None]


@dataclass(frozen=True)
class Tags:
    tags: Array
    placed: bool = True  # If not, it is known which columns a tensor holds, but not where.

    def flagged(self, flag: int) -> "Tags":
        return replace(self, tags=np.where(self.tags, self.tags | flag, 0))

    @property
    def columns(self) -> Array:
        """The index of each value's column, or -1."""
        return np.asarray(self.tags // _STEP - 1)


def input_tags(specs: Sequence[TensorSpec], rows: int) -> dict[str, Tags]:
    tagged, first = {}, 1
    for spec in specs:
        tags = _STEP * np.arange(first, first + spec.size).reshape(spec.shape)
        tagged[spec.name] = Tags(np.stack([tags] * rows))
        first += spec.size
    return tagged


def follow(
    node: Node, tagged: Mapping[str, Tags], constants: Constants, opsets: dict[str, int]
) -> dict[str, Tags]:
    """The tags of a node's outputs. A value that has two columns behind it leaves them unplaced."""
    operator = operator_for(node)
    sources = operator.data_inputs(node) if operator.moves else node.reads()
    if operator.kind is Kind.PICK:
        sources = node.inputs[:1]
    elif operator.kind is Kind.LOOKUP and node.inputs[0] not in tagged:
        sources = node.inputs[1:]
    held = [tagged[name] for name in sources if name in tagged]
    if not held:
        return {}
    known = all(x.placed for x in held)
    if known and (placed := _placed(node, sources, tagged, constants, opsets)):
        return {name: Tags(tags) for name, tags in zip(node.outputs, placed, strict=True)}
    return dict.fromkeys(node.outputs, mixed(held))


def mixed(parts: Sequence[Tags]) -> Tags:
    return Tags(np.unique(np.concatenate([x.tags.ravel() for x in parts])), placed=False)


def _placed(
    node: Node,
    sources: Sequence[str],
    tagged: Mapping[str, Tags],
    constants: Constants,
    opsets: dict[str, int],
) -> list[Array]:
    """Each output's tags, or nothing if their places are not known."""
    feed = {}
    for name in filter(None, node.inputs):
        if name in sources and name in tagged:
            feed[name] = tagged[name].tags
        elif (value := constants(name)) is not None:
            feed[name] = np.zeros(value.shape, np.int64) if name in sources else value
        else:
            return []
    operator, first = operator_for(node), feed[node.inputs[0]]
    if operator.kind is Kind.ELEMENTWISE:
        return _merged(np.array(np.broadcast_arrays(*feed.values())), (0,), keep=False)
    if node.op == "Gather" and node.inputs[0] not in tagged:  # A table is looked up.
        index, axis = feed[node.inputs[1]], node.attrs.get("axis", 0) % first.ndim
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        spread = index.reshape(*index.shape, *[1] * len(after))
        return [np.broadcast_to(spread, (*before, *index.shape, *after))]
    if node.op in ("ArgMax", "ReduceMax"):  # An encoder finds its category with these.
        axes = feed[node.inputs[1]].tolist() if node.input(1) else [node.attrs.get("axis", 0)]
        return _merged(first, tuple(axes), keep=bool(node.attrs.get("keepdims", 1)))
    if operator.moves and node.inputs[0] in sources:
        try:
            results = ReferenceEvaluator(node.to_proto(), opsets=opsets).run(None, feed)
        except (IndexError, RuntimeError, TypeError, ValueError):  # Export reports such a fault.
            return []
        return [np.asarray(result) for result in results]
    return []


def _merged(tags: Array, axes: tuple[int, ...], *, keep: bool) -> list[Array]:
    """The one column along `axes`, if there is no more than one."""
    last = tags.max(axes, keepdims=True)
    if ((tags // _STEP != last // _STEP) & (tags != 0)).any():
        return []
    return [last if keep else last.squeeze(axes)]
