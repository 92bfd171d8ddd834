"""The operators of `ai.onnx.ml`, against onnxruntime's own kernels."""

from functools import partial

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from batchproof import BatchproofError
from batchproof.compiler.analysis import float32_steps
from batchproof.compiler.analysis.float64 import run_float64
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.operators import tree_ensembles
from batchproof.compiler.pipeline import compile_model
from batchproof.runtime.engine import Engine
from tests.batches import changed
from tests.classic import (
    CASES,
    SCALING,
    THRESHOLDS,
    WIDTH,
    classifier,
    ensemble,
    ensemble_of_whole_numbers,
    forest,
    linear,
    ml,
    model_of,
    regressor,
    single,
    stumps,
)
from tests.graphs import export, plain, rows_for
from tests.rationals import rewritten

SHARES = {"leaves": (0.005, 0.08)}
one_score = partial(linear, "LinearClassifier", 1, ["label", "y"], classlabels_ints=[4, 7])

TREES = {
    **{name: build for name, build in CASES.items() if "ree" in name},
    **{
        name: partial(regressor, 2, aggregate_function=name, base_values=[0.5, -2.0])
        for name in ("AVERAGE", "MIN", "MAX")
    },
    **{name: partial(regressor, 3, post_transform=name) for name in ("LOGISTIC", "SOFTMAX")},
    "SOFTMAX_ZERO": partial(
        classifier, [0, 1, 2], [0, 2], post_transform="SOFTMAX_ZERO", base_values=[0.0] * 3
    ),
    "PROBIT": partial(regressor, shape={"leaves": (0.002, 0.03)}, post_transform="PROBIT"),
    "only EQ": partial(regressor, shape={"modes": ["EQ"]}),
    "float64": partial(regressor, dtype=np.float64),
    "a booster of two classes": partial(
        classifier, [-1, 1], [0], post_transform="LOGISTIC", base_values=[0.3]
    ),
    "margins of two classes": partial(classifier, [0, 1], [0]),
    "a forest of two classes": partial(classifier, ["no", "yes"], [0], SHARES),
    "text labels": partial(classifier, ["a", "é", "c"], range(3), base_values=[0.1, 0.2, -0.3]),
    "TreeEnsemble on float64": partial(ensemble_of_whole_numbers, np.float64, aggregate_function=0),
    "TreeEnsemble of maxima": partial(ensemble_of_whole_numbers, aggregate_function=3),
    "Imputer": single("Imputer", imputed_value_floats=[1.5, 2, 3, 4], replaced_value_float=np.nan),
}
OTHERS = {
    "one score for two classes": one_score,
    "Imputer of zeros": single("Imputer", imputed_value_floats=[1.5]),
    "Imputer of integers": single(
        "Imputer", np.int64, imputed_value_int64s=[7], replaced_value_int64=2
    ),
    **{f"Normalizer {norm}": single("Normalizer", norm=norm) for norm in ("MAX", "L1", "L2")},
    **{f"Scaler of {t}": single("Scaler", t, **SCALING) for t in ("float64", "int64")},
    "Binarizer": single("Binarizer", threshold=0.3),
    "FeatureVectorizer": single("FeatureVectorizer", inputs=["x", "x"], inputdimensions=[3, 6]),
    "ArrayFeatureExtractor": lambda: model_of(ml("ArrayFeatureExtractor", "xi"), i=[[3], [0]]),
}


def served(model, rows, **options):
    compiled = compile_model(model, arithmetic="exact", **options)
    answers = run_graph(compiled.lowered.graph, rows, 64)
    for spec in compiled.traced.outputs:
        if spec.labels:
            answers[spec.name] = np.array(spec.labels, object)[answers[spec.name]]
    return answers


@pytest.mark.parametrize("name", TREES | OTHERS)
def test_an_operator_gives_onnxruntimes_values_on_thresholds_and_beside_them(name):
    model = (TREES | OTHERS)[name]()
    values = [THRESHOLDS, *(np.nextafter(THRESHOLDS, np.float32(end)) for end in (-99, 99))]
    values += [[1.5, np.nan, np.nan] if name in TREES else []]
    x = np.random.default_rng(0).choice(np.concatenate(values), (300, WIDTH))
    x[0], x[np.abs(x) < 1e-40] = 0, 0
    rows = {"x": x.astype(rows_for(model)["x"].dtype)}
    answers = served(model, rows)
    for output, truth in plain(model)(rows).items():
        assert answers[output].dtype == truth.dtype
        if truth.dtype.kind == "f":
            np.testing.assert_allclose(answers[output], truth, rtol=1e-5, atol=2e-6)
        else:
            assert answers[output].tolist() == truth.tolist()


def test_the_newer_operator_follows_the_specification_where_onnxruntime_does_not():
    """A fraction is in no set of whole numbers, and transform 1 is a softmax."""
    rows = {"x": np.random.default_rng(0).choice(np.float32([0.3, -0.7, 2.5]), (50, WIDTH))}
    powers = np.exp(ReferenceEvaluator(ensemble()).run(None, rows)[0])
    ours = served(ensemble(post_transform=1), rows)["y"]
    np.testing.assert_allclose(ours, powers / powers.sum(axis=1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("named", [0, 1])
def test_a_booster_whose_leaves_are_all_positive_still_gives_a_logistic(named):
    rows = rows_for(model := classifier([0, 1], [named], SHARES, post_transform="LOGISTIC"))
    margin = plain(regressor(shape=SHARES))(rows)["y"][:, 0]
    answers = served(model, rows)
    np.testing.assert_allclose(answers["y"][:, 1], 1 / (1 + np.exp(-margin)), rtol=1e-6)
    assert answers["label"].all()


def test_of_two_classes_with_a_score_each_the_higher_wins():
    answers = served(model := classifier([0, 1], [0, 1], SHARES), rows_for(model))
    assert answers["label"].tolist() == answers["y"].argmax(axis=1).tolist()
    assert 0 < answers["label"].mean() < 1


@pytest.mark.parametrize("name", ["TreeEnsembleRegressor", "LinearRegressor"])
def test_the_error_is_against_float64(name):
    assert 1e-9 < compile_model(CASES[name]()).lowered.error < 1e-7


FEEDS = {
    "Scaler": ([ml("Scaler", outputs=["s"], offset=[0.1], scale=[0.3])], np.float32),
    "Div": ([helper.make_node("Div", ["x", "k"], ["s"])], np.float32),
    "Cast": ([helper.make_node("Cast", ["x"], ["s"], to=1)], np.float64),
}


def on_thresholds(name):
    """A model that has a threshold at what each row becomes, and those rows."""
    nodes, dtype = FEEDS[name]
    build = partial(model_of, *nodes, dtype=dtype, width=1, k=np.float32(3))
    rows = {"x": np.random.default_rng(0).normal(size=(40, 1)).astype(dtype)}
    return build(stumps(plain(build())(rows)["s"], [0, 1], ["s"])), rows


@pytest.mark.parametrize("name", FEEDS)
def test_what_feeds_a_tree_rounds_as_in_the_source(name):
    model, rows = on_thresholds(name)
    compiled, truth = compile_model(model, arithmetic="exact", rows=rows), plain(model)(rows)["y"]
    for optimise in (False, True):
        assert (
            run_graph(compiled.lowered.graph, rows, 64, optimise=optimise)["y"].tobytes()
            == truth.tobytes()
        )
    assert (run_float64(compiled.traced.graph, rows)["y"] == truth).all()


@pytest.mark.parametrize("name", FEEDS)
def test_control_a_wider_value_takes_the_other_branch(name, monkeypatch):
    monkeypatch.setattr(float32_steps, "_rounds", lambda node, types: False)
    model, rows = on_thresholds(name)
    assert (run_graph(rewritten(model).graph, rows, 64)["y"] != plain(model)(rows)["y"]).sum() > 5


def rows_changed_by_the_batch(device, out):
    """Two huge leaves cancel, so that float32 does not hide how the others were added."""
    rng = np.random.default_rng(0)
    leaves = rng.normal(size=(200, 2)) * 10.0 ** rng.integers(-4, 1, (200, 1))
    leaves[0], leaves[-1] = 2.0**27, -(2.0**27)
    model = model_of(stumps(rng.normal(size=200), leaves), width=1)
    bundle, rows = export(model, out, arithmetic="exact"), rows_for(model, 100)
    lone = Engine(bundle, device="cpu", threads=1).run(rows)
    return changed(Engine(bundle, device=device, threads=2).run, rows, [[5], range(100)], lone)


def test_leaves_add_up_alike_on_any_threads(device, tmp_path):
    assert rows_changed_by_the_batch(device, tmp_path) == 0


def test_control_leaves_off_the_grid_do_not(monkeypatch, tmp_path):
    monkeypatch.setattr(tree_ensembles, "snap_leaves", lambda weights, *_: weights)
    with pytest.raises(BatchproofError, match="gives other bits"):
        rows_changed_by_the_batch("cpu", tmp_path)


DAMAGED = {
    "loop": partial(regressor, nodes_truenodeids=[1, 0, 5, 0, 0, 0, 0] * 12),
    "has a loop": partial(ensemble, nodes_falseleafs=[0] * 14, nodes_falsenodeids=[0] * 14),
    "not there": partial(regressor, nodes_falsenodeids=[9] * 84),
    "not a finite number": partial(regressor, target_weights=[np.nan] * 48),
    "not a post_transform": partial(regressor, post_transform="SQUARE"),
    "lacks 'n_targets'": lambda: model_of(ml("TreeEnsembleRegressor", **forest())),
    "2 intercepts for 3 classes": partial(
        linear, "LinearClassifier", 2, ["label", "y"], classlabels_ints=[1, 2, 3]
    ),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_a_damaged_model_is_refused_in_words(words):
    with pytest.raises(BatchproofError, match=words):
        compile_model(DAMAGED[words]())
