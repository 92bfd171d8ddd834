"""What is known of some operators that have no exact form, or that export rewrites first."""

from batchproof.compiler.ir.forest import ML
from batchproof.compiler.operators.moves import guard_index
from batchproof.compiler.operators.operator import (
    Kind,
    Linear,
    Operator,
    Rounding,
    along_axis,
    within_a_row,
)
from batchproof.compiler.operators.order import given_axis

OPERATORS = {
    "ArrayFeatureExtractor": Operator(Kind.MOVE, rounding=Rounding.NEVER, domain=ML),
    "BatchNormalization": Operator(axes=within_a_row),
    "CumProd": Operator(axes=given_axis),
    "Hardmax": Operator(axes=along_axis(-1), decides=True),
    "IsInf": Operator(Kind.ELEMENTWISE, rounding=Rounding.NEVER),
    "LpPool": Operator(Kind.SUM, axes=within_a_row, float64_reference=False),
    "LRN": Operator(Kind.SUM, axes=within_a_row, float64_reference=False),
    "MeanVarianceNormalization": Operator(
        Kind.SUM, axes=lambda use: use.node.attrs.get("axes", [0, 2, 3])
    ),
    "QuantizeLinear": Operator(rounding=Rounding.IEEE),
    "Scaler": Operator(Kind.ELEMENTWISE, linear=Linear.FIRST, domain=ML),
    "ScatterElements": Operator(guard=guard_index),
    "ScatterND": Operator(guard=guard_index),
}
