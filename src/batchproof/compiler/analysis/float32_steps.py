"""Where a float becomes a decision, the source's own float32 rounding is part of its meaning.

`int(log(16 / 8) / log(16) * 8)` is 2 in float32 and 1 in float64, and a tree's threshold is often a
value that training saw, rounded to float32. So each step on the way to a decision is rounded as the
source rounds it. For + - * / and square root that gives the float32 result itself, since
53 >= 2 * 24 + 2. Other functions get the nearest float32, from which a library may be one off.

The way back ends at a sum, which has no one float32 value to follow.
"""

from dataclasses import dataclass

import numpy as np

from batchproof.compiler.ir.graph import Graph, Node, Types
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind, Rounding


@dataclass(frozen=True)
class Roundings:
    # The tensors to round, each with the type that the source gives it.
    types: Types
    # The tensors on the way to a decision whose values go on into other arithmetic too.
    reused: set[str]


def decides(node: Node, types: Types) -> bool:
    to_whole = node.op == "Cast" and node.output in types and types[node.output].kind != "f"
    return to_whole or operator_for(node).decides


def find_roundings(graph: Graph, types: Types) -> Roundings:
    floats = {name for name, dtype in types.items() if dtype.kind == "f"}
    followed: set[str] = set()
    reused: set[str] = set()
    rounded: Types = {}
    for node in reversed(graph.nodes):
        made = followed.intersection(node.outputs)
        if _rounds(node, types):
            rounded |= {name: types[name] for name in made if types[name].itemsize < 8}
        operator = operator_for(node)
        on_the_way = bool(made) and not operator.sums
        gives_floats = node.output in floats and operator.kind is not Kind.TREES
        if on_the_way or decides(node, types):
            followed |= floats.intersection(node.inputs)
        if gives_floats and not on_the_way:
            reused.update(node.inputs)
    return Roundings(rounded, reused & followed)


def _rounds(node: Node, types: Types) -> bool:
    if node.op == "Cast" and {node.inputs[0], node.output} <= types.keys():
        return not np.can_cast(types[node.inputs[0]], types[node.output])
    return operator_for(node).rounding is not Rounding.NEVER
