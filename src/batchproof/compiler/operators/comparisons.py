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
    """PyTorch's attention has `Where(IsNaN(s), 0, s)` after a softmax, and ours gives no NaN."""
    condition, _, otherwise = node.inputs
    test, softmax = context.source.producer(condition), context.source.producer(otherwise)
    tests_for_nan = test and test.op == "IsNaN" and test.inputs[0] == otherwise
    if tests_for_nan and softmax and softmax.op == "Softmax":
        broadcasts = context.layouts[node.output].shapes != context.layouts[otherwise].shapes
        if not broadcasts:
            return context.value(otherwise)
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
