"""Comparisons, logic, and the choice between two values."""

from batchproof.compiler.exact.context import Context
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators.moves import unchanged
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Rounding,
    always,
)


def where(context: Context, node: Node) -> Value:
    """PyTorch's attention replaces a softmax's NaNs, and ours has none."""
    test = context.source.producer(node.inputs[0])
    tested = test and test.op == "IsNaN" and context.source.producer(test.inputs[0])
    if tested and tested.op == "Softmax" and tested.output == node.inputs[2]:
        same = context.layouts[node.output].shapes == context.layouts[tested.output].shapes
        return context.value(tested.output) if same else unchanged(context, node)[0]
    return unchanged(context, node)[0]


def _test(body: str, *, decides: bool = False) -> Operator:
    example = Example(body, z=(8,))
    return Operator(Kind.ELEMENTWISE, unchanged, example, rounding=Rounding.NEVER, decides=decides)


_TWO_TESTS = "a = Less(x, z); n = Neg(x); b = Less(n, z)"

OPERATORS = {
    **{
        op: _test(f"y = {op}(x, z)", decides=True)
        for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    },
    **{op: _test(f"{_TWO_TESTS}; y = {op}(a, b)") for op in ("And", "Or", "Xor")},
    "IsNaN": _test("gone = IsNaN(x); y = Where(gone, z, x)"),
    "Not": _test("a = Less(x, z); y = Not(a)"),
    "Where": Operator(
        Kind.ELEMENTWISE,
        where,
        Example("c = Less(x, zero); y = Where(c, a, b)", zero=0.0, a=(8,), b=(8,)),
        bound=lambda use: max(use.bound(1), use.bound(2)),
        rounding=Rounding.NEVER,
        in_float32=always,
    ),
}
