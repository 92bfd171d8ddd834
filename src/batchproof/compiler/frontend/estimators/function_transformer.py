"""FunctionTransformer. Its function is called on a stand-in that records what numpy is asked."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.frontend.estimators.rules import ANY, INVERSES, TRANSFORMS, rule
from batchproof.compiler.frontend.estimators.symbolic import Features
from batchproof.compiler.ir.builder import Value
from batchproof.errors import BatchproofError, first_line

_INCREASING: dict[str, Callable[[Value], Value]] = {
    "exp": lambda x: x.op("Exp"),
    "expit": lambda x: x.op("Sigmoid"),
    "expm1": formulas.expm1,
    "exp2": lambda x: (x * math.log(2)).op("Exp"),
    "exp10": lambda x: (x * math.log(10)).op("Exp"),
    "log": lambda x: x.op("Log"),
    "log10": lambda x: x.op("Log") / math.log(10),
    "log1p": formulas.log1p,
    "log2": lambda x: x.op("Log") / math.log(2),
    "sqrt": lambda x: x.op("Sqrt"),
    "tanh": lambda x: x.op("Tanh"),
    "arcsinh": lambda x: x.op("Sign") * (abs(x) + (x * x + 1.0).op("Sqrt")).op("Log"),
    "cbrt": lambda x: x.op("Sign") * abs(x).op("Pow", 1 / 3),
}
_UNARY: dict[str, Callable[[Value], Value]] = {
    "absolute": abs,
    "ceil": lambda x: x.op("Ceil"),
    "cos": lambda x: x.op("Cos"),
    "fabs": abs,
    "floor": lambda x: x.op("Floor"),
    "negative": lambda x: -x,
    "reciprocal": lambda x: 1.0 / x,
    "rint": lambda x: x.op("Round"),
    "sign": lambda x: x.op("Sign"),
    "sin": lambda x: x.op("Sin"),
    "square": lambda x: x * x,
}
_BINARY = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}


@rule(
    TRANSFORMS,
    "FunctionTransformer",
    "func inverse_func validate accept_sparse check_inverse feature_names_out kw_args inv_kw_args",
)
def apply_function(step: Any, features: Features) -> Features:
    return _trace(step.func, step.kw_args, features)


@rule(INVERSES, "FunctionTransformer", ANY)
def apply_inverse(step: Any, features: Features) -> Features:
    return _trace(step.inverse_func, step.inv_kw_args, features)


def _trace(function: Any, arguments: dict[str, Any] | None, features: Features) -> Features:
    if function is None:
        return features
    try:
        result = function(_Traced(features), **(arguments or {}))
        if not isinstance(result, _Traced):
            raise TypeError(f"it gives a {type(result).__name__}")
    except BatchproofError:
        raise
    except Exception as error:  # It is the user's function, and may raise anything.
        raise BatchproofError(
            f"Cannot export the function {getattr(function, '__name__', function)!r}: "
            f"{first_line(error)}. It may only use arithmetic and numpy's usual functions of one "
            "value, such as np.log1p."
        ) from error
    return result.features


@dataclass(eq=False)
class _Traced(NDArrayOperatorsMixin):
    """Stands in for an array or a DataFrame."""

    features: Features

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name, features = ufunc.__name__, self.features
        if method != "__call__" or options or name not in _INCREASING | _UNARY | _BINARY:
            raise TypeError(f"there is no rule for this use of {name}")
        if name in _BINARY:
            return _Traced(self._combine(_BINARY[name], *operands))
        matrix = formulas.where_present(features.numbers(), (_INCREASING | _UNARY)[name])
        if name in _UNARY:
            return _Traced(features.with_values(matrix, same_bits=name not in ("sin", "cos")))
        return _Traced(features.increasing(matrix, [ufunc] * len(features), same_bits=False))

    def _combine(self, op: str, left: Any, right: Any) -> Features:
        if op in ("Add", "Mul") and not isinstance(left, _Traced):
            left, right = right, left
        if op != "Pow" and not isinstance(right, _Traced):
            return self.features.calculate(op, self._constant(right))
        sides = [side for side in (left, right) if isinstance(side, _Traced)]
        wider = max((side.features for side in sides), key=len)
        x, y = self._operand(left), self._operand(right)
        missing = x.op("IsNaN").op("Or", y.op("IsNaN"))
        if isinstance(right, _Traced):
            y = missing.op("Where", 1.0, y)
        result = missing.op("Where", 1.0, x).op(op, y)
        return wider.with_values(missing.op("Where", np.nan, result), same_bits=op != "Pow")

    def _operand(self, side: Any) -> Value:
        if isinstance(side, _Traced):
            return side.features.numbers()
        return self.features.numbers().builder.value(self._constant(side))

    def _constant(self, value: Any) -> Any:
        """numpy rounds a Python number to the type of the array that it meets."""
        dtype = self.features.dtype if type(value) in (int, float) else np.float64
        return np.asarray(value, dtype).astype(np.float64)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("it uses a function that has no rule")

    def __bool__(self) -> bool:
        raise TypeError("it branches on the values")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no rule for .{name}")

    def __getitem__(self, key: Any) -> "_Traced":
        """`x[:, [0, 2]]` of an array, or `x[["a", "c"]]` of a DataFrame."""
        sample = self.features.sample
        if hasattr(sample, "columns") and isinstance(key, list):
            return _Traced(self.features.select(map(sample.columns.get_loc, key)))
        if not (isinstance(key, tuple) and key[0] == slice(None)) or isinstance(key[1], int):
            raise TypeError("it picks other than a list of columns")
        return _Traced(self.features.select(np.arange(len(self.features))[key[1]]))

    def clip(self, low: float | None = None, high: float | None = None, out: None = None) -> Any:
        bounds = -np.inf if low is None else low, np.inf if high is None else high
        return _Traced(self.features.clip(*np.clip(bounds, -1e300, 1e300)))

    def toarray(self) -> "_Traced":
        return self
