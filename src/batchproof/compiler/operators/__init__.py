"""The table of operators. Each module is one family, and ends in its entries."""

from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators import (
    activations,
    comparisons,
    dense,
    ieee_arithmetic,
    inexact,
    moves,
    normalization,
    order,
    powers,
    recurrent,
    reductions,
    resize,
    tree_ensembles,
    windows,
)
from batchproof.compiler.operators.operator import Operator

FAMILIES = {
    "Products": dense.OPERATORS,
    "Convolution and pooling": windows.OPERATORS | resize.OPERATORS,
    "Recurrent": recurrent.OPERATORS,
    "Reductions": reductions.OPERATORS,
    "Norms": normalization.OPERATORS,
    "Along an axis": order.OPERATORS,
    "Activations": activations.OPERATORS,
    "Arithmetic": ieee_arithmetic.OPERATORS | powers.OPERATORS,
    "Comparisons": comparisons.OPERATORS,
    "Shapes": moves.OPERATORS,
    "Trees": tree_ensembles.OPERATORS,
}
EXACT_OPERATORS = {op: entry for family in FAMILIES.values() for op, entry in family.items()}
_ALL = inexact.OPERATORS | EXACT_OPERATORS
_UNKNOWN = Operator()


def operator_for(node: Node) -> Operator:
    entry = _ALL.get(node.op, _UNKNOWN)
    return entry if entry.domain == node.domain else _UNKNOWN
