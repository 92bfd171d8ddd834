"""Steps that hold other steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchproof.compiler.frontend.classic import both_margins, both_shares
from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.frontend.estimators.rules import (
    ANY,
    INVERSES,
    MODELS,
    TRANSFORMS,
    Scores,
    inverse_transform,
    predict,
    refuse,
    rule,
    run,
    transform,
)
from batchproof.compiler.frontend.estimators.symbolic import Feature, Features, columns_of
from batchproof.compiler.ir.builder import Value
from batchproof.errors import BatchproofError

_SEARCHES = "GridSearchCV HalvingGridSearchCV HalvingRandomSearchCV RandomizedSearchCV"


@rule(TRANSFORMS, "Pipeline", "steps transform_input")
def transform_in_turn(pipeline: Any, features: Features) -> Features:
    for _, step in pipeline.steps:
        features = transform(step, features)
    return features


@rule(INVERSES, "Pipeline", ANY)
def invert_in_turn(pipeline: Any, features: Features) -> Features:
    for _, step in reversed(pipeline.steps):
        features = inverse_transform(step, features)
    return features


@rule(MODELS, "Pipeline", "steps transform_input")
def predict_at_end(pipeline: Any, features: Features) -> Scores:
    for _, step in pipeline.steps[:-1]:
        features = transform(step, features)
    return predict(pipeline.steps[-1][1], features)


@rule(
    TRANSFORMS,
    "ColumnTransformer",
    "transformers remainder sparse_threshold transformer_weights verbose_feature_names_out "
    "force_int_remainder_cols",
)
def transform_by_column(step: Any, features: Features) -> list[Feature]:
    columns = []
    for name, part, chosen in step.transformers_:
        indices = step._transformer_to_input_indices[name]
        if part == "drop" or not len(indices):
            continue
        if np.isscalar(chosen):
            raise BatchproofError(
                f"Cannot export: a {type(part).__name__} takes the column {chosen!r} alone, as a "
                "step for free text does. Text can only be a category, as in OneHotEncoder."
            )
        columns += _weighted(step, name, transform(part, features.select(indices)))
    return columns


@rule(TRANSFORMS, "FeatureUnion", "transformer_list transformer_weights verbose_feature_names_out")
def transform_side_by_side(step: Any, features: Features) -> list[Feature]:
    columns = []
    for name, part in step.transformer_list:
        if part != "drop":
            columns += _weighted(step, name, transform(part, features))
    return columns


def _weighted(step: Any, name: str, features: Features) -> list[Feature]:
    weight = (step.transformer_weights or {}).get(name)
    if weight is not None:
        features = features.calculate("Mul", features.dtype(weight))
    return list(features.columns)


@rule(TRANSFORMS, "FrozenEstimator", "estimator")
def transform_frozen(step: Any, features: Features) -> Features:
    return transform(step.estimator, features)


@rule(MODELS, "FrozenEstimator", "estimator")
def predict_frozen(model: Any, features: Features) -> Scores:
    return predict(model.estimator, features)


@rule(MODELS, _SEARCHES, ANY)
def predict_with_best(search: Any, features: Features) -> Scores:
    return predict(search.best_estimator_, features)


@rule(MODELS, "TransformedTargetRegressor", "regressor transformer func inverse_func check_inverse")
def predict_and_invert(model: Any, features: Features) -> Scores:
    values, width = _values(model.regressor_, features), model.transformer_.n_features_in_
    targets = Features(columns_of(values, width), np.ones((1, width)))
    return Scores(values=inverse_transform(model.transformer_, targets).numbers())


@rule(MODELS, "FixedThresholdClassifier", "estimator threshold pos_label response_method")
def decide_at_fixed_threshold(model: Any, features: Features) -> Scores:
    threshold = None if model.threshold == "auto" else model.threshold
    return _decide(model, features, model.pos_label, threshold)


@rule(
    MODELS,
    "TunedThresholdClassifierCV",
    "estimator scoring response_method thresholds cv refit store_cv_results",
)
def decide_at_tuned_threshold(model: Any, features: Features) -> Scores:
    return _decide(model, features, model._curve_scorer._get_pos_label(), model.best_threshold_)


def _decide(model: Any, features: Features, positive: Any, threshold: float | None) -> Scores:
    """A threshold on a probability becomes the model's cutoff, and any other a node."""
    inner = getattr(model, "estimator_", model.estimator)
    by_margin = model.response_method == "decision_function" or not hasattr(inner, "predict_proba")
    scores = predict(inner, replace(features, calibrated=True) if by_margin else features)
    index = 1 if positive is None else list(inner.classes_).index(positive)
    if threshold is None:
        threshold = 0.0 if by_margin else 0.5
    if not by_margin and 0 < threshold < 1:
        return replace(scores, label=None, cutoff=(index, float(threshold)))
    both = both_margins(_margins(inner, scores)) if by_margin else _probabilities(inner, scores)
    return replace(scores, label=_label_from(both, index, float(threshold)), cutoff=None)


def _label_from(scores: Value, index: int, threshold: float) -> Value:
    reached = formulas.column(scores, index).op("GreaterOrEqual", threshold)
    return reached.op("Where", np.array(index), np.array(1 - index)).squeeze(1)


@rule(MODELS, "CalibratedClassifierCV", "estimator method cv ensemble")
def calibrate(model: Any, features: Features) -> Scores:
    if model.method not in ("sigmoid", "isotonic", "temperature"):
        raise refuse(model, "method")
    features = replace(features, calibrated=True)
    folds = [_calibrate_fold(fold, features) for fold in model.calibrated_classifiers_]
    return Scores(probabilities=_mean(folds))


def _calibrate_fold(fold: Any, features: Features) -> Value:
    inner, count = fold.estimator, len(fold.classes)
    if len(inner.classes_) != count:
        raise BatchproofError("Cannot export: a fold of CalibratedClassifierCV lacks a class.")
    scores, by_margin = predict(inner, features), hasattr(inner, "decision_function")
    x = _margins(inner, scores) if by_margin else _probabilities(inner, scores)
    if fold.method == "temperature":
        if not by_margin:
            x = (x + 1e-12).op("Log")
        elif count == 2:
            x = both_margins(x)
        return (x * float(fold.calibrators[0].beta_)).op("Softmax")
    if count == 2 and not by_margin:
        x = formulas.column(x, 1)
    if fold.method == "sigmoid":
        slopes, offsets = np.array([[each.a_, each.b_] for each in fold.calibrators], float).T
        shares = (-(x * slopes + offsets)).op("Sigmoid")
    else:
        knots = [each.X_thresholds_ for each in fold.calibrators]
        shares = formulas.interpolate(x, knots, [each.y_thresholds_ for each in fold.calibrators])
    return both_shares(shares) if count == 2 else formulas.normalised(shares, count)


@rule(MODELS, "VotingRegressor", "estimators weights")
def average_values(model: Any, features: Features) -> Scores:
    values = [_values(member, features) for member in model.estimators_]
    return Scores(values=_mean(values, model._weights_not_none))


@rule(MODELS, "VotingClassifier", "estimators voting weights flatten_transform")
def vote(model: Any, features: Features) -> Scores:
    count, weights = len(model.classes_), model._weights_not_none
    members = [(member, predict(member, features)) for member in model.estimators_]
    if model.voting == "soft":
        return Scores(probabilities=_mean([_probabilities(*each) for each in members], weights))
    votes = _sum([_votes(scores, count) for _, scores in members], weights)
    return Scores(label=votes.op("ArgMax", axis=1, keepdims=0), others={"votes": votes})


@rule(
    MODELS,
    "BaggingClassifier BaggingRegressor",
    "estimator n_estimators max_samples max_features bootstrap bootstrap_features oob_score "
    "warm_start",
)
def bag(model: Any, features: Features) -> Scores:
    count, parts = len(getattr(model, "classes_", ())), []
    for member, chosen in zip(model.estimators_, model.estimators_features_, strict=True):
        if len(getattr(member, "classes_", ())) != count:
            raise BatchproofError("Cannot export: a member of BaggingClassifier lacks a class.")
        own = features.select(chosen)
        if not own.is_sparse:
            own = replace(own, sample=np.asarray(own.sample))
        scores = predict(member, own)
        parts.append(scores.values or scores.probabilities or _votes(scores, count))
    return Scores(probabilities=_mean(parts)) if count else Scores(values=_mean(parts))


@rule(
    MODELS,
    "StackingClassifier StackingRegressor",
    "estimators final_estimator cv stack_method passthrough",
)
def stack(model: Any, features: Features) -> Scores:
    count, columns = len(getattr(model, "classes_", ())), []
    methods = [method for method in model.stack_method_ if method != "drop"]
    for member, method in zip(model.estimators_, methods, strict=True):
        scores = predict(member, replace(features, calibrated=True))
        if method == "predict_proba":
            own = columns_of(_probabilities(member, scores), count)
            columns += own[1:] if count == 2 else own
        elif method == "decision_function":
            columns += columns_of(_margins(member, scores), 1 if count == 2 else count)
        elif count:
            columns += columns_of(label_of(scores, count).unsqueeze(1).cast(np.float64), 1)
        else:
            columns += columns_of(_required(scores.values, member, "predict"), 1)
    if model.passthrough:
        columns += features.columns
    sample = run(model, "transform", features.sample)
    return predict(model.final_estimator_, replace(features, columns=columns, sample=sample))


def label_of(scores: Scores, count: int) -> Value:
    """The index of the class that a classifier predicts."""
    if scores.label:
        return scores.label
    if scores.cutoff and scores.probabilities:
        return _label_from(scores.probabilities, *scores.cutoff)
    best = scores.probabilities or scores.margins
    assert best
    if count == 2 and not scores.probabilities:
        best = both_margins(best)
    return best.op("ArgMax", axis=1, keepdims=0)


def _votes(scores: Scores, count: int) -> Value:
    """1 for the predicted class, and 0 for the others."""
    return formulas.one_hot(label_of(scores, count).unsqueeze(1).cast(np.float64), np.arange(count))


def _sum(parts: Sequence[Value], weights: Sequence[float] | None) -> Value:
    if weights is not None:
        parts = [part * float(weight) for part, weight in zip(parts, weights, strict=True)]
    return sum(parts[1:], parts[0])


def _mean(parts: Sequence[Value], weights: Sequence[float] | None = None) -> Value:
    return _sum(parts, weights) / float(len(parts) if weights is None else sum(weights))


def _values(model: Any, features: Features) -> Value:
    return _required(predict(model, features).values, model, "predict")


def _probabilities(model: Any, scores: Scores) -> Value:
    return _required(scores.probabilities, model, "predict_proba")


def _margins(model: Any, scores: Scores) -> Value:
    return _required(scores.margins, model, "decision_function")


def _required(result: Value | None, model: Any, method: str) -> Value:
    if result is None:
        raise BatchproofError(
            f"Cannot export: there is no rule for {type(model).__name__}.{method}."
        )
    return result
