"""Finding a step's rule, and refusing what the rule does not understand."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from batchproof.compiler.frontend.estimators.symbolic import Feature, Features
from batchproof.compiler.ir.builder import Value
from batchproof.errors import BatchproofError, brief, first_line

# For a step whose effect is read from what it answers or saves, and not from its parameters.
ANY = "*"
# These never change an answer, once the step is fitted.
_HARMLESS = {"copy", "memory", "n_jobs", "random_state", "verbose"}
# Every class of these libraries has the rule that bears the library's name.
_LIBRARIES = ("catboost", "category_encoders", "lightgbm", "xgboost")
# The rule for every other class.
OTHERS = "others"


@dataclass(frozen=True, kw_only=True)
class Scores:
    """What a model's methods give, each as a matrix."""

    values: Value | None = None  # a regressor's `predict`
    probabilities: Value | None = None
    margins: Value | None = None  # `decision_function`, which has one column for two classes
    # The index of the predicted class, as [rows], where that is not simply the likeliest.
    label: Value | None = None
    # Of two classes: the index of one, and the probability from which it is predicted.
    cutoff: tuple[int, float] | None = None
    others: Mapping[str, Value] = field(default_factory=dict)  # of any other kind of model, by name


Transform = Callable[[Any, Features], Features | Sequence[Feature]]
Predict = Callable[[Any, Features], Scores]
Function = TypeVar("Function", bound=Transform | Predict)


@dataclass(frozen=True)
class Rule:
    apply: Any
    understands: frozenset[str]


TRANSFORMS: dict[str, Rule] = {}
INVERSES: dict[str, Rule] = {}
MODELS: dict[str, Rule] = {}


def rule(table: dict[str, Rule], classes: str, understands: str) -> Callable[[Function], Function]:
    """Register a function for some classes. Both strings are lists of names."""

    def register(function: Function) -> Function:
        for name in classes.split():
            table[name] = Rule(function, frozenset(understands.split()))
        return function

    return register


def transform(step: Any, features: Features) -> Features:
    """The features after a step."""
    if step is None or (isinstance(step, str) and step == "passthrough"):
        return features
    found = _rule_for(step, TRANSFORMS)
    sample = run(step, "transform", features.sample)
    return _with_sample(step, features, found.apply(step, features), sample)


def inverse_transform(step: Any, features: Features) -> Features:
    if _class_name(step) not in INVERSES:
        raise BatchproofError(f"Cannot export: there is no rule to invert a {type(step).__name__}.")
    _rule_for(step, TRANSFORMS)  # which lists the parameters
    result = _rule_for(step, INVERSES).apply(step, features)
    return _with_sample(step, features, result, features.sample)


def predict(model: Any, features: Features) -> Scores:
    scores: Scores = _rule_for(model, MODELS).apply(model, features)
    return scores


def run(step: Any, method: str, rows: Any) -> Any:
    """A step's own result. It gets a copy, since it may have been told to work in place."""
    try:
        return getattr(step, method)(rows.copy())
    except Exception as error:  # It is the user's step, and may raise anything.
        raise BatchproofError(
            f"{type(step).__name__} fails on the rows to calibrate with: {first_line(error)}."
        ) from error


def refuse(step: Any, parameter: str) -> BatchproofError:
    value = brief(getattr(step, parameter), 80)
    return BatchproofError(f"Cannot export a {type(step).__name__} with {parameter}={value}.")


def library_of(step: Any) -> str | None:
    modules = {kind.__module__.partition(".")[0] for kind in type(step).__mro__}
    return next((name for name in (*_LIBRARIES, "sklearn") if name in modules), None)


def _class_name(step: Any) -> str:
    """A user's own class has no rule, even if it inherits from one that has, or has its name."""
    if (library := library_of(step)) in _LIBRARIES:
        return str(library)
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else OTHERS


def _rule_for(step: Any, table: Mapping[str, Rule]) -> Rule:
    found = table.get(_class_name(step)) or table[OTHERS]
    if ANY in found.understands:
        return found
    for name, parameter in inspect.signature(type(step)).parameters.items():
        known = name in found.understands or name in _HARMLESS
        if not known and repr(getattr(step, name)) != repr(parameter.default):
            raise refuse(step, name)
    return found


def _with_sample(
    step: Any, before: Features, result: Features | Sequence[Feature], sample: Any
) -> Features:
    columns = result.columns if isinstance(result, Features) else result
    if np.shape(sample)[1:] != (len(columns),):
        raise BatchproofError(
            f"Cannot export: {type(step).__name__} gives rows of the shape "
            f"{list(np.shape(sample)[1:])}, and was read as giving {len(columns)} columns."
        )
    if hasattr(sample, "nnz"):
        sample = sample.tocsr()  # the form that takes an index
    return replace(before, columns=columns, sample=sample)
