"""Trees: those of scikit-learn, LightGBM, XGBoost and CatBoost."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import treelite

from batchproof.compiler.frontend.boosters import read_booster
from batchproof.compiler.frontend.estimators.categorical import look_up
from batchproof.compiler.frontend.estimators.converted import convert_model, insert
from batchproof.compiler.frontend.estimators.rules import ANY, MODELS, Scores, rule, transform
from batchproof.compiler.frontend.estimators.symbolic import Features, columns_of
from batchproof.compiler.frontend.treelite_model import Trees, add_link, add_trees
from batchproof.errors import BatchproofError, first_line

# These decide the trees, and nothing after that.
_FITTING = """
    alpha bootstrap ccp_alpha class_weight criterion early_stopping interaction_cst
    l2_regularization max_bins max_depth max_features max_iter max_leaf_nodes max_samples
    min_impurity_decrease min_samples_leaf min_samples_split min_weight_fraction_leaf monotonic_cst
    n_estimators n_iter_no_change oob_score quantile scoring splitter subsample tol
    validation_fraction warm_start
"""


@rule(MODELS, "lightgbm xgboost", ANY)
def boost(model: Any, features: Features) -> Scores:
    trees = read_booster(model, features.sample)
    columns = list(features.columns)
    for index, categories in trees.categories.items():
        codes = np.array([np.nan, np.nan, *range(len(categories))])[:, None]
        (columns[index],) = columns_of(look_up(columns[index], categories, codes), 1)
    scores = _scores(trees, replace(features, columns=columns))
    return scores if hasattr(model, "decision_function") else replace(scores, margins=None)


@rule(
    MODELS,
    "ExtraTreesClassifier ExtraTreesRegressor RandomForestClassifier RandomForestRegressor",
    _FITTING,
)
def average_trees(model: Any, features: Features) -> Scores:
    if hasattr(model, "classes_") and model.n_outputs_ > 1:
        return convert_model(model, features)
    return replace(_scores(_read(model, "float32"), features), margins=None)


@rule(
    MODELS,
    "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor",
    _FITTING,
)
def one_tree(model: Any, features: Features) -> Scores:
    """Treelite reads only forests, so it becomes a forest of one."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest = (RandomForestClassifier if hasattr(model, "classes_") else RandomForestRegressor)(1)
    vars(forest).update({name: x for name, x in vars(model).items() if name.endswith("_")})
    forest.estimators_ = [model]
    return average_trees(forest, features)


@rule(
    MODELS, "GradientBoostingClassifier GradientBoostingRegressor", f"{_FITTING} learning_rate loss"
)
def gradient_boost(model: Any, features: Features) -> Scores:
    trees = _read(model, "float32")
    return _scores(replace(trees, slope=2.0) if model.loss == "exponential" else trees, features)


@rule(
    MODELS,
    "HistGradientBoostingClassifier HistGradientBoostingRegressor",
    f"{_FITTING} learning_rate loss categorical_features",
)
def boost_on_bins(model: Any, features: Features) -> Scores:
    """Its trees read the categorical columns first, as codes from an encoder of its own."""
    if np.any(model.is_categorical_):
        encoder = model._preprocessor.named_transformers_["encoder"]
        codes = transform(encoder, features.select(np.flatnonzero(model.is_categorical_)))
        numbers = features.select(np.flatnonzero(~model.is_categorical_))
        features = replace(features, columns=[*codes.columns, *numbers.columns])
        model = copy.copy(model)
        model._preprocessor = None
    return _scores(_read(model, "float64"), features)


def _read(model: Any, dtype: str) -> Trees:
    try:
        return Trees(model=treelite.sklearn.import_model(model), dtype=dtype)
    except (treelite.TreeliteError, NotImplementedError) as error:
        raise BatchproofError(f"Cannot read the model's trees: {first_line(error)}.") from error


def _scores(trees: Trees, features: Features) -> Scores:
    x = features.for_decisions(trees.cuts, trees.dtype, ties=-1)
    margins = add_trees(trees, x, wide=features.calibrated)
    if trees.classifies:
        return Scores(probabilities=add_link(trees, margins), margins=margins)
    return Scores(values=add_link(trees, margins))


@rule(MODELS, "catboost", ANY)
def boost_symmetric_trees(model: Any, features: Features) -> Scores:
    """CatBoost writes the ONNX, which lacks the link of a count and the stored threshold."""
    _check_catboost(model)
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_model(path := str(Path(folder, "model.onnx")), format="onnx")
        except Exception as error:  # Its own, from C++.
            raise BatchproofError(f"CatBoost cannot write ONNX: {first_line(error)}.") from error
        file = onnx.load(path)
    if file.graph.node[-1].op_type == "ZipMap":
        file.graph.output[-1].name = file.graph.node.pop().input[0]
    cuts = {
        index: np.nextafter(np.array(borders, np.float32), np.inf).astype(np.float64)
        for index, borders in model.get_borders().items()
        if len(borders)
    }
    *_, scores = insert(file, features.for_decisions(cuts, np.float32, ties=-1)).values()
    scores = scores.cast(np.float64)
    if not len(model.classes_):
        counts = model.get_all_params()["loss_function"].startswith(("Poisson", "Tweedie"))
        return Scores(values=scores.op("Exp") if counts else scores)
    threshold = model.get_probability_threshold() if len(model.classes_) == 2 else 0.5
    return Scores(probabilities=scores, cutoff=None if threshold == 0.5 else (1, threshold))


def _check_catboost(model: Any) -> None:
    if coded := [*model.get_cat_feature_indices(), *model.get_text_feature_indices()]:
        raise BatchproofError(
            f"Cannot export: CatBoost hashes the categories or texts of "
            f"{', '.join(repr(model.feature_names_[i]) for i in coded)}, which has no ONNX form. "
            "Encode those columns as numbers before fitting, or use LightGBM or XGBoost."
        )
    settings = model.get_all_params()
    # With these losses it starts from the labels' average, unless it is given a baseline.
    averages = settings["loss_function"].partition(":")[0] in ("MAE", "MAPE", "Quantile", "RMSE")
    chosen = "boost_from_average" in model.get_params() or not model.get_params()
    if averages and not (
        chosen or settings.get("boost_from_average") or model.get_scale_and_bias()[1]
    ):
        raise BatchproofError(
            "Cannot export: the CatBoost model was fitted with a baseline, so each answer needs an "
            "offset that is not in the model. Fit it without one."
        )
