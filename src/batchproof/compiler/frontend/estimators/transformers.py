"""Steps that compute with numbers. Each does its arithmetic in the order that scikit-learn does."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special, stats

from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.frontend.estimators.rules import ANY, INVERSES, TRANSFORMS, refuse, rule
from batchproof.compiler.frontend.estimators.symbolic import (
    Feature,
    Features,
    columns_of,
    join,
    lacks_text,
)
from batchproof.compiler.ir.builder import Value, integers
from batchproof.tensors import Array

# With a normal output, QuantileTransformer keeps this far from the ends.
_BOUNDS_THRESHOLD = 1e-7


@rule(
    TRANSFORMS,
    "SimpleImputer",
    "missing_values strategy fill_value add_indicator keep_empty_features",
)
def impute(step: Any, features: Features) -> list[Feature]:
    missing = _is_missing(step.missing_values, features)
    kept, fills = [], np.zeros(len(features))
    for index, (column, fill) in enumerate(zip(features.columns, step.statistics_, strict=True)):
        if fill != fill and not step.keep_empty_features:  # Training saw no value in it.
            continue
        kept.append(index)
        if column.source and column.is_text:
            fills[index] = column.source.code(fill)
        elif isinstance(fill, str):
            raise lacks_text(column)
        else:
            fills[index] = features.dtype(fill)
    if step.strategy != "constant":
        features.note_landmarks([fill] for fill in fills)
    filled = missing.op("Where", fills, join(features.columns))
    fills_nan = _is_nan(step.missing_values)
    columns = []
    for index in kept:
        column = replace(features.columns[index], matrix=filled, width=len(features), index=index)
        columns.append(replace(column, imputed=True) if fills_nan else replace(column, curve=None))
    if step.add_indicator:
        columns += indicate(step.indicator_, features)
    return columns


@rule(TRANSFORMS, "MissingIndicator", "missing_values features sparse error_on_new")
def indicate(step: Any, features: Features) -> list[Feature]:
    flags = _is_missing(step.missing_values, features).cast(np.float64)
    columns = columns_of(flags, len(features))
    return [columns[index] for index in step.features_]


def _is_missing(marker: Any, features: Features) -> Value:
    """An imputer that looks for NaN leaves None alone, and one that looks for None leaves NaN."""
    codes, takes_blank = np.full(len(features), np.nan), np.zeros(len(features), bool)
    for index, column in enumerate(features.columns):
        blank_is_none = column.source is not None and column.source.blank is None
        if marker is None:
            takes_blank[index] = blank_is_none
        elif _is_nan(marker):
            takes_blank[index] = not (blank_is_none and isinstance(marker, float))
        elif column.source and column.is_text:
            codes[index] = column.source.code(marker)
        elif not isinstance(marker, str):
            codes[index] = features.dtype(marker)
    x = join(features.columns)
    if takes_blank.all():
        return x.op("IsNaN")
    return x.op("IsNaN").op("And", takes_blank).op("Or", x.op("Equal", codes))


def _is_nan(marker: Any) -> bool:
    return str(marker) in ("nan", "<NA>") and not isinstance(marker, str)


@rule(TRANSFORMS, "StandardScaler", "with_mean with_std")
def standardise(step: Any, features: Features) -> Features:
    if step.with_std:
        features.note_landmarks(step.mean_[:, None] + np.sqrt(step.var_)[:, None] * [-0.5, 0, 0.5])
    if step.with_mean:
        features = features.calculate("Sub", step.mean_.astype(features.dtype))
    if step.with_std and features.is_sparse:
        return _divide(features, step.scale_)
    return _divide(features, step.scale_.astype(features.dtype)) if step.with_std else features


@rule(INVERSES, "StandardScaler", ANY)
def unstandardise(step: Any, features: Features) -> Features:
    if step.with_std:
        features = features.calculate("Mul", step.scale_)
    return features.calculate("Add", step.mean_) if step.with_mean else features


@rule(TRANSFORMS, "RobustScaler", "with_centering with_scaling quantile_range unit_variance")
def scale_robustly(step: Any, features: Features) -> Features:
    if step.with_centering:
        features.note_landmarks(step.center_[:, None])
        features = features.calculate("Sub", step.center_)
    return _divide(features, step.scale_) if step.with_scaling else features


@rule(INVERSES, "RobustScaler", ANY)
def unscale_robustly(step: Any, features: Features) -> Features:
    if step.with_scaling:
        features = features.calculate("Mul", step.scale_)
    return features.calculate("Add", step.center_) if step.with_centering else features


@rule(TRANSFORMS, "MinMaxScaler", "feature_range clip")
def scale_to_range(step: Any, features: Features) -> Features:
    features.note_landmarks(np.linspace(step.data_min_, step.data_max_, 5).T)
    features = features.calculate("Mul", step.scale_).calculate("Add", step.min_)
    return features.clip(*step.feature_range) if step.clip else features


@rule(INVERSES, "MinMaxScaler", ANY)
def unscale_from_range(step: Any, features: Features) -> Features:
    return features.calculate("Sub", step.min_).calculate("Div", step.scale_)


@rule(TRANSFORMS, "MaxAbsScaler", "clip")
def scale_by_largest(step: Any, features: Features) -> Features:
    features = _divide(features, step.scale_)
    return features.clip(-1, 1) if step.clip else features


@rule(INVERSES, "MaxAbsScaler", ANY)
def unscale_by_largest(step: Any, features: Features) -> Features:
    return features.calculate("Mul", step.scale_)


def _divide(features: Features, scale: Array) -> Features:
    """scikit-learn multiplies a sparse matrix by the reciprocal, which rounds differently."""
    if features.is_sparse:
        return features.calculate("Mul", 1 / scale)
    return features.calculate("Div", scale)


@rule(TRANSFORMS, "Normalizer", "norm")
def normalise(step: Any, features: Features) -> Features:
    x = features.numbers()
    op = {"l1": "ReduceSum", "l2": "ReduceL2", "max": "ReduceMax"}[step.norm]
    size = abs(x).reduce(op, [1])
    tiny = size.op("Less", 10 * float(np.finfo(features.dtype).eps))
    return features.with_values(x / tiny.op("Where", 1.0, size), same_bits=False)


@rule(TRANSFORMS, "Binarizer", "threshold")
def binarise(step: Any, features: Features) -> list[Feature]:
    cut = np.nextafter(float(features.dtype(step.threshold)), np.inf)
    x = features.for_decisions(
        dict.fromkeys(range(len(features)), np.array([cut])), np.float64, ties=-1
    )
    return columns_of(x.op("GreaterOrEqual", float(cut)).cast(np.float64), len(features))


@rule(TRANSFORMS, "KBinsDiscretizer", "n_bins encode strategy quantile_method dtype subsample")
def discretise(step: Any, features: Features) -> list[Feature]:
    edges = [np.asarray(own[1:-1], np.float64) for own in step.bin_edges_]
    cuts = {index: own for index, own in enumerate(edges) if len(own)}
    x = features.for_decisions(cuts, step.dtype or np.float64, ties=1)
    bins = formulas.count_reached(x, edges)
    if step.encode == "ordinal":
        return columns_of(bins, len(features))
    owners = np.repeat(np.arange(len(features)), step.n_bins_)
    positions = np.concatenate([np.arange(count) for count in step.n_bins_])
    repeated = bins.op("Gather", integers(owners), axis=1)
    return columns_of(formulas.one_hot(repeated, positions), len(positions))


@rule(TRANSFORMS, "PolynomialFeatures", "degree interaction_only include_bias order")
def multiply(step: Any, features: Features) -> list[Feature]:
    """Each term's factors are multiplied from the last to the first. Ones fill a shorter term."""
    x, width = features.numbers(), len(features)
    ones = formulas.column(x, 0).op("IsNaN").op("Where", 1.0, 1.0)
    x = x.builder.concat([x, ones], axis=1)
    factors = np.full((len(step.powers_), max(1, step.powers_.sum(axis=1).max())), width)
    for term, powers in zip(factors, step.powers_, strict=True):
        term[: powers.sum()] = np.repeat(np.arange(width), powers)[::-1]
    product = x.op("Gather", integers(factors[:, 0]), axis=1)
    for indices in factors.T[1:]:
        product = product * x.op("Gather", integers(indices), axis=1)
        product = formulas.rounded(product, features.dtype)
    approximate = any(column.approximate for column in features.columns)
    return columns_of(product, len(factors), approximate=approximate)


@rule(
    TRANSFORMS,
    "SplineTransformer",
    "n_knots degree knots extrapolation include_bias order sparse_output",
)
def expand_in_splines(step: Any, features: Features) -> list[Feature]:
    """Between two knots, each spline is a polynomial. Its coefficients are looked up."""
    if step.extrapolation not in ("constant", "continue", "linear", "periodic"):
        raise refuse(step, "extrapolation")
    columns = []
    for index, splines in enumerate(step.bsplines_):
        knots = splines.t[splines.k : len(splines.t) - splines.k]
        low, high, count = float(knots[0]), float(knots[-1]), splines.c.shape[1]
        given = x = features.select([index]).numbers()
        if step.extrapolation == "periodic":
            x = x - ((x - low) / (high - low)).op("Floor") * (high - low)
        elif step.extrapolation != "continue":
            x = formulas.clip(x, low, high)
        piece = formulas.count_reached(x, [knots[1:-1]])
        offset, row = x - formulas.pick([knots[:-1]], piece), piece.cast(np.int64).squeeze(1)
        values = offset * 0.0
        for order in range(splines.k, -1, -1):
            taylor = splines(knots[:-1], nu=order) / math.factorial(order)
            values = values * offset + x.builder.op("Gather", taylor, row)
        if step.extrapolation == "linear":
            slopes = given.op("Less", low).op("Where", splines(low, nu=1), splines(high, nu=1))
            values = values + (given - x) * slopes
        columns += columns_of(values, count, approximate=True)[: count - (not step.include_bias)]
    return columns


@rule(TRANSFORMS, "PowerTransformer", "method standardize")
def power_transform(step: Any, features: Features) -> Features:
    powers = np.asarray(step.lambdas_, np.float64)

    def box_cox(x: Value) -> Value:
        return _power_of_log(x.op("Log"), x.builder.value(powers))

    def yeo_johnson(x: Value) -> Value:
        negative = x.op("Less", 0.0)
        size = _power_of_log(formulas.log1p(abs(x)), negative.op("Where", 2 - powers, powers))
        return negative.op("Where", -size, size)

    if step.method == "box-cox":
        ours, theirs = box_cox, special.boxcox
    else:
        ours, theirs = yeo_johnson, getattr(step, "_yeo_johnson_transform", stats.yeojohnson)
    functions = [partial(_with_power, theirs, power) for power in step.lambdas_]
    matrix = formulas.where_present(features.numbers(), ours)
    features = features.increasing(matrix, functions, same_bits=False)
    return standardise(step._scaler, features) if step.standardize else features


@rule(INVERSES, "PowerTransformer", ANY)
def undo_power_transform(step: Any, features: Features) -> Features:
    if step.standardize:
        features = unstandardise(step._scaler, features)
    y, powers = features.numbers(), np.asarray(step.lambdas_, np.float64)
    if step.method == "box-cox":
        return features.with_values(
            _log_of_power(y, y.builder.value(powers)).op("Exp"), same_bits=False
        )
    negative = y.op("Less", 0.0)
    size = formulas.expm1(_log_of_power(abs(y), negative.op("Where", 2 - powers, powers)))
    return features.with_values(negative.op("Where", -size, size), same_bits=False)


def _with_power(function: Any, power: float, values: Array) -> Array:
    return np.asarray(function(values, power))


def _power_of_log(log: Value, power: Value) -> Value:
    """(x^p - 1) / p from log(x). At p = 0 that is log(x) itself."""
    zero = power.op("Equal", 0.0)
    return zero.op("Where", log, formulas.expm1(log * power) / zero.op("Where", 1.0, power))


def _log_of_power(y: Value, power: Value) -> Value:
    """The inverse of `_power_of_log`."""
    zero = power.op("Equal", 0.0)
    return zero.op("Where", y, formulas.log1p(y * power) / zero.op("Where", 1.0, power))


@rule(TRANSFORMS, "QuantileTransformer", "n_quantiles output_distribution subsample")
def quantile_transform(step: Any, features: Features) -> Features:
    quantiles = np.asarray(step.quantiles_, np.float64).T
    shares, lowest, highest = step.references_, quantiles[:, 0], quantiles[:, -1]
    features.note_landmarks(quantiles[:, :: max(1, len(shares) // 20)])

    def ours(x: Value) -> Value:
        # A value that several quantiles share gets the mean of the first's share and the last's.
        upward = formulas.interpolate(x, list(quantiles), [shares] * len(quantiles))
        downward = formulas.interpolate(
            -x, list(-quantiles[:, ::-1]), [shares[::-1]] * len(quantiles)
        )
        share = formulas.rounded((upward + downward) * 0.5, features.dtype)
        if step.output_distribution == "uniform":
            share = x.op("Equal", highest).op("Where", 1.0, share)
            return x.op("Equal", lowest).op("Where", 0.0, share)
        above = formulas.rounded(x + _BOUNDS_THRESHOLD, features.dtype).op("Greater", highest)
        below = formulas.rounded(x - _BOUNDS_THRESHOLD, features.dtype).op("Less", lowest)
        share = below.op("Where", 0.0, above.op("Where", 1.0, share))
        return formulas.normal_quantile(share, _BOUNDS_THRESHOLD)

    def theirs(own: Array, values: Array) -> Array:
        return np.asarray(step._transform_col(values.copy(), own, False))

    matrix = formulas.where_present(features.numbers(), ours)
    functions = [partial(theirs, own) for own in step.quantiles_.T]
    return features.increasing(matrix, functions, same_bits=False)


@rule(INVERSES, "QuantileTransformer", ANY)
def undo_quantile_transform(step: Any, features: Features) -> Features:
    share, quantiles = features.numbers(), np.asarray(step.quantiles_, np.float64).T
    if step.output_distribution == "normal":
        share = formulas.normal_share(share)
    values = formulas.interpolate(share, [step.references_] * len(quantiles), list(quantiles))
    if step.output_distribution == "normal":
        values = share.op("Greater", 1 - _BOUNDS_THRESHOLD).op("Where", quantiles[:, -1], values)
        values = share.op("Less", _BOUNDS_THRESHOLD).op("Where", quantiles[:, 0], values)
    return features.with_values(values, same_bits=False)


@rule(
    TRANSFORMS,
    "GenericUnivariateSelect RFE RFECV SelectFdr SelectFpr SelectFromModel SelectFwe SelectKBest "
    "SelectPercentile SequentialFeatureSelector VarianceThreshold",
    ANY,
)
def select(step: Any, features: Features) -> Features:
    return features.select(step.get_support(indices=True))
