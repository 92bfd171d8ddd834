"""Support vector machines, and features that approximate a kernel."""

from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from batchproof.compiler.frontend.estimators.converted import convert_model
from batchproof.compiler.frontend.estimators.rules import MODELS, TRANSFORMS, Scores, refuse, rule
from batchproof.compiler.frontend.estimators.symbolic import Feature, Features, columns_of
from batchproof.compiler.ir.builder import Value
from batchproof.tensors import Array

_SVM = "C cache_size coef0 degree gamma kernel max_iter nu shrinking tol"


@rule(MODELS, "NuSVR SVR", f"{_SVM} epsilon")
def regress_by_kernel(model: Any, features: Features) -> Scores:
    return Scores(values=_sums(model, features, _dense(model.dual_coef_)))


@rule(MODELS, "NuSVC SVC", f"{_SVM} break_ties class_weight probability")
def classify_by_kernel(model: Any, features: Features) -> Scores:
    """Each pair of classes has a margin, and a vote. The votes decide, even with probabilities."""
    count, coefficients = len(model.classes_), _dense(model.dual_coef_)
    if count == 2:
        margins = _sums(model, features, coefficients)
        label = margins.op("Greater", 0.0).cast(np.int64).squeeze(1)
    else:
        pairs = list(combinations(range(count), 2))
        owners = np.repeat(np.arange(count), model.n_support_)
        weights, sides = np.zeros((len(pairs), len(owners))), np.zeros((len(pairs), count))
        for row, (first, second) in enumerate(pairs):
            weights[row, owners == first] = coefficients[second - 1, owners == first]
            weights[row, owners == second] = coefficients[first, owners == second]
            sides[row, [first, second]] = 1, -1
        by_pair = _sums(model, features, weights)
        first_wins = by_pair.op("Greater", 0.0).cast(np.float64)
        votes = first_wins.op("Gemm", sides, (sides < 0).sum(axis=0).astype(float))
        confidence = by_pair.op("MatMul", sides)
        margins = votes + confidence / ((abs(confidence) + 1.0) * 3.0)
        label = (margins if model.break_ties else votes).op("ArgMax", axis=1, keepdims=0)
    scores = Scores(margins=margins, label=label)
    if hasattr(model, "predict_proba"):
        return replace(scores, probabilities=convert_model(model, features).probabilities)
    return scores


@rule(TRANSFORMS, "Nystroem", "coef0 degree gamma kernel n_components")
def approximate_kernel(step: Any, features: Features) -> list[Feature]:
    gamma = 1 / len(features) if step.gamma is None else step.gamma
    offset, degree = 1 if step.coef0 is None else step.coef0, step.degree or 3
    kernel = _kernel(step, features.numbers(), _dense(step.components_), gamma, offset, degree)
    result = kernel.op("MatMul", step.normalization_.T)
    return columns_of(result, len(step.normalization_), approximate=True)


def _sums(model: Any, features: Features, weights: Array) -> Value:
    x, vectors = features.numbers(), _dense(model.support_vectors_)
    if model.kernel == "linear":
        return x.op("Gemm", weights @ vectors, model.intercept_, transB=1)
    kernel = _kernel(model, x, vectors, model._gamma, model.coef0, model.degree)
    return kernel.op("Gemm", weights, model.intercept_, transB=1)


def _kernel(step: Any, x: Value, vectors: Array, gamma: float, offset: float, degree: int) -> Value:
    """The kernel of each row with each vector."""
    if step.kernel == "rbf":
        # Near their mean, the vectors' squares lose fewer digits in the difference.
        centre = vectors.mean(axis=0)
        x, vectors = x.op("Sub", centre), vectors - centre
        distances = x.op("Gemm", -2 * vectors, np.square(vectors).sum(axis=1), transB=1)
        return ((distances + x.reduce("ReduceSumSquare", [1])) * -float(gamma)).op("Exp")
    products = x.op("MatMul", vectors.T)
    if step.kernel == "linear":
        return products
    if step.kernel in ("poly", "polynomial"):
        return (products * float(gamma) + float(offset)).op("Pow", float(degree))
    if step.kernel == "sigmoid":
        return (products * float(gamma) + float(offset)).op("Tanh")
    raise refuse(step, "kernel")


def _dense(matrix: Any) -> Array:
    return np.asarray(matrix.toarray() if hasattr(matrix, "nnz") else matrix, np.float64)
