"""Linear models."""

from typing import Any

import numpy as np

from batchproof.compiler.frontend.classic import both_margins, both_shares
from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.frontend.estimators.rules import MODELS, Scores, rule
from batchproof.compiler.frontend.estimators.symbolic import Features
from batchproof.compiler.ir.builder import Value

# These decide the coefficients, and nothing after that.
_FITTING = """
    C Cs alpha alpha_1 alpha_2 alpha_init alpha_per_target alphas average class_weight
    compute_score copy_X criterion cv dual early_stopping eps epsilon eta0 fit_intercept fit_path
    gcv_mode intercept_scaling jitter l1_ratio l1_ratios lambda_1 lambda_2 lambda_init
    learning_rate max_iter max_n_alphas max_subpopulation n_alphas n_iter_no_change
    n_nonzero_coefs n_subsamples noise_variance penalty positive power_t precompute quantile refit
    scoring selection shuffle solver solver_options store_cv_results threshold_lambda tol
    use_legacy_attributes validation_fraction warm_start
"""


def weighted_sums(model: Any, features: Features) -> Value:
    weights = model.coef_.toarray() if hasattr(model.coef_, "toarray") else model.coef_
    weights = np.asarray(weights, np.float64).reshape(-1, len(features))
    intercepts = np.broadcast_to(np.asarray(model.intercept_, np.float64), len(weights))
    return features.numbers().op("Gemm", weights, intercepts, transB=1)


@rule(
    MODELS,
    "ARDRegression BayesianRidge ElasticNet ElasticNetCV HuberRegressor Lars LarsCV Lasso LassoCV "
    "LassoLars LassoLarsCV LassoLarsIC LinearRegression LinearSVR MultiTaskElasticNet "
    "MultiTaskElasticNetCV MultiTaskLasso MultiTaskLassoCV OrthogonalMatchingPursuit "
    "OrthogonalMatchingPursuitCV PassiveAggressiveRegressor QuantileRegressor Ridge RidgeCV "
    "SGDRegressor TheilSenRegressor",
    f"{_FITTING} loss",
)
def regress(model: Any, features: Features) -> Scores:
    return Scores(values=weighted_sums(model, features))


@rule(MODELS, "GammaRegressor PoissonRegressor TweedieRegressor", f"{_FITTING} link power")
def regress_with_link(model: Any, features: Features) -> Scores:
    link = getattr(model, "link", "log")
    if link == "auto":
        link = "log" if model.power > 0 else "identity"
    sums = weighted_sums(model, features)
    return Scores(values=sums.op("Exp") if link == "log" else sums)


@rule(MODELS, "LogisticRegression LogisticRegressionCV", _FITTING)
def classify_logistic(model: Any, features: Features) -> Scores:
    margins, count = weighted_sums(model, features), len(model.classes_)
    if count == 2 or model.solver == "liblinear":
        return Scores(probabilities=_one_against_rest(margins, count), margins=margins)
    return Scores(probabilities=margins.op("Softmax"), margins=margins)


@rule(
    MODELS,
    "LinearSVC PassiveAggressiveClassifier Perceptron RidgeClassifier RidgeClassifierCV",
    f"{_FITTING} loss multi_class",
)
def classify_by_margin(model: Any, features: Features) -> Scores:
    return Scores(margins=weighted_sums(model, features))


@rule(MODELS, "SGDClassifier", f"{_FITTING} loss")
def classify_by_loss(model: Any, features: Features) -> Scores:
    margins, count = weighted_sums(model, features), len(model.classes_)
    if model.loss == "log_loss":
        probabilities = _one_against_rest(margins, count)
    elif model.loss == "modified_huber":
        shares = (formulas.clip(margins, -1, 1) + 1.0) / 2.0
        probabilities = both_shares(shares) if count == 2 else formulas.normalised(shares, count)
    else:
        return Scores(margins=margins)
    # Several classes' probabilities can be at their limit, and then the margins decide.
    label = margins.op("ArgMax", axis=1, keepdims=0) if count > 2 else None
    return Scores(probabilities=probabilities, margins=margins, label=label)


def _one_against_rest(margins: Value, count: int) -> Value:
    if count == 2:
        return both_margins(margins).op("Sigmoid")
    return formulas.normalised(margins.op("Sigmoid"), count)
