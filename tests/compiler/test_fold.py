from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchproof.compiler.analysis import batch_axis
from batchproof.compiler.fold.batch_norms import fold_norms
from batchproof.compiler.frontend.tidy import tidy
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.onnx_file import input_specs, read_onnx
from batchproof.compiler.pipeline import compile_model
from tests.graphs import error, plain, rows_for, simple

NORM = "y = BatchNormalization(a, g, b, m, v)"
FIRST = "n = BatchNormalization(x, g, b, m, v)"
W = {"w": (6, 4)}
CONSTANT = "Constant<value = float[1,4] {0.5, -1.0, 2.0, 0.25}>()"

FOLDABLE = {
    "Gemm": (6, f"a = Gemm(x, w, c); {NORM}", W | {"c": (4,)}),
    "Gemm with no bias": (6, f"a = Gemm(x, w); {NORM}", W),
    "Gemm with transB": (6, f"a = Gemm<transB=1>(x, w); {NORM}", {"w": (4, 6)}),
    "Gemm, square, with transB": (4, f"a = Gemm<transB=1>(x, w); {NORM}", {"w": (4, 4)}),
    "Gemm with transA": (6, f"t = Transpose(x); a = Gemm<transA=1>(t, w); {NORM}", W),
    "alpha and beta": (6, f"a = Gemm<alpha=0.3, beta=-2.0>(x, w, c); {NORM}", W | {"c": (4,)}),
    "a scalar bias": (6, f"a = Gemm(x, w, c); {NORM}", W | {"c": 0.7}),
    "a bias of one row": (6, f"a = Gemm(x, w, c); {NORM}", W | {"c": (1, 4)}),
    "MatMul": (6, f"a = MatMul(x, w); {NORM}", W),
    "MatMul and Add": (6, f"p = MatMul(x, w); a = Add(p, c); {NORM}", W | {"c": (4,)}),
    "Add with the bias first": (6, f"p = MatMul(x, w); a = Add(c, p); {NORM}", W | {"c": (4,)}),
    "MatMul and Transpose": ("5,6", f"p = MatMul(x, w); a = Transpose<perm=[0,2,1]>(p); {NORM}", W),
    "Conv 1-D": ("3,9", f"a = Conv(x, w, c); {NORM}", {"w": (4, 3, 2), "c": (4,)}),
    "Conv 2-D": ("3,5,5", f"a = Conv<pads=[1,1,1,1]>(x, w); {NORM}", {"w": (4, 3, 3, 3)}),
    "Conv 3-D": ("2,4,4,4", f"a = Conv(x, w); {NORM}", {"w": (4, 2, 2, 2, 2)}),
    "grouped Conv": ("6,5,5", f"a = Conv<group=2>(x, w); {NORM}", {"w": (4, 3, 2, 2)}),
    "depthwise Conv": ("4,5,5", f"a = Conv<group=4>(x, w); {NORM}", {"w": (4, 1, 2, 2)}),
    "ConvTranspose": ("4,3,3", f"a = ConvTranspose(x, w); {NORM}", {"w": (4, 4, 2, 2)}),
    "grouped ConvTranspose": (
        "6,3,3",
        f"a = ConvTranspose<group=2, strides=[2,2]>(x, w, c); {NORM}",
        {"w": (6, 2, 2, 2), "c": (4,)},
    ),
    "shared weights": (
        6,
        "a = Gemm(x, w); n = BatchNormalization(a, g, b, m, v); o = Gemm(x, w); y = Mul(n, o)",
        W,
    ),
    "weights in a Constant": (1, f"w = {CONSTANT}; a = Gemm(x, w); {NORM}", {}),
    "consecutive norms": (6, f"p = Gemm(x, w); a = BatchNormalization(p, b, m, g, v); {NORM}", W),
    "a large epsilon": (6, "a = Gemm(x, w); y = BatchNormalization<epsilon=0.5>(a, g, b, m, v)", W),
    "negative and zero gamma": (6, f"a = Gemm(x, w); {NORM}", W | {"g": [-1.0, 0, 2, -0.0]}),
    "zero variance": (6, f"a = Gemm(x, w); {NORM}", W | {"v": [0.0, 1, 0, 2]}),
    "forward into Gemm": (4, f"{FIRST}; y = Gemm<transB=1, alpha=2.0>(n, w)", {"w": (3, 4)}),
    "forward into MatMul": (4, f"{FIRST}; y = MatMul(n, w)", {"w": (4, 3)}),
    "forward, past a Relu": (
        4,
        "r = Relu(x); n = BatchNormalization(r, g, b, m, v); y = Gemm(n, w)",
        {"w": (4, 3)},
    ),
    "forward, flattened": ("4,3", f"{FIRST}; f = Flatten(n); y = Gemm(f, w)", {"w": (12, 3)}),
    "forward into Conv": ("4,7", f"{FIRST}; y = Conv<group=2>(n, w)", {"w": (6, 2, 3)}),
}
UNFOLDABLE = {
    "has another reader": (
        6,
        "a = Gemm(x, w); n = BatchNormalization(a, g, b, m, v); y = Add(n, a)",
        W,
    ),
    "on another axis than the outputs": ("4,6", f"a = MatMul(x, w); {NORM}", W),
    "on another axis than the inputs": ("4,4", f"{FIRST}; y = MatMul(n, w)", {"w": (4, 4)}),
    "pads with zeros": ("4,7", f"{FIRST}; y = Conv<pads=[1,1]>(n, w)", {"w": (2, 4, 3)}),
}


def checked(model):
    """The folded model's norms, after comparing its values with the untouched model's."""
    conversion, rows = compile_model(model, arithmetic="float32"), rows_for(model)
    assert "BatchNormalization" not in {node.op for node in conversion.lowered.graph.nodes}
    assert error(run_graph(conversion.lowered.graph, rows, 64)["y"], plain(model)(rows)["y"]) < 1e-6
    assert all(norm.error < 3e-7 for norm in conversion.stats.norms)
    return conversion.stats.norms


@pytest.mark.parametrize("name", FOLDABLE)
def test_a_foldable_norm_is_folded(name):
    shape, body, weights = FOLDABLE[name]
    norms = checked(simple(shape, body, norm=4, **weights))
    assert [norm.folded for norm in norms] == [True] * body.count("BatchNormalization")


@pytest.mark.parametrize("reason", UNFOLDABLE)
def test_a_wrong_fold_is_declined_with_its_reason_and_the_values_are_kept(reason):
    shape, body, weights = UNFOLDABLE[reason]
    (norm,) = checked(simple(shape, body, norm=4, **weights))
    assert not norm.folded
    assert reason in norm.outcome


STEPS = [
    "Gemm({x}, w)",
    "Gemm<transB=1, alpha=0.5, beta=2.0>({x}, w, m)",
    "MatMul({x}, w)",
    "Add({x}, b)",
    "Mul(g, {x})",
    "Sub(m, {x})",
    "Div({x}, v)",
    "Relu({x})",
    "Add({x}, {earlier})",
    *["BatchNormalization({x}, g, b, m, v)"] * 4,
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=7), st.integers(0, 999))
def test_random_graphs_keep_their_values(steps, seed):
    names = ["x", *(f"t{index}" for index in range(len(steps)))]
    lines = [
        f"{names[i + 1]} = {step.format(x=names[i], earlier=names[seed % (i + 1)])}"
        for i, step in enumerate(steps)
    ]
    body = "; ".join([*lines, f"y = Add({names[-1]}, b)"])
    norms = checked(simple(5, body, norm=5, w=(5, 5), seed=seed))
    assert len(norms) == body.count("BatchNormalization")


def test_statistics_are_exported_as_they_were():
    given = {"g": [1.0, 2], "b": [3.0, 4], "m": [5.0, 6], "v": [7.0, 8]}
    (norm,) = checked(simple(2, "[bn] y = BatchNormalization<epsilon=0.5>(x, g, b, m, v)", **given))
    assert [norm.gamma, norm.beta, norm.mean, norm.variance] == list(given.values())
    assert (norm.name, norm.eps) == ("bn", 0.5)


@pytest.mark.parametrize(
    ("name", "norms", "folded"),
    [
        ("resnet50", 53, 53),
        ("densenet121", 121, 59),
        ("inception_v2", 69, 69),
        ("shufflenet", 49, 49),
    ],
)
def test_the_light_models_that_onnx_ships_fold(name, norms, folded):
    model = read_onnx(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    source, rng = tidy(model, input_specs(model, {})[0]), np.random.default_rng(0)
    # They ship with one value for every weight, which would hide a fold along the wrong axis.
    for node in source.nodes:
        for key in node.inputs[1:] if node.op in ("Conv", "Gemm", "BatchNormalization") else ():
            shape = source.constants[key].shape
            drawn = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
            drawn = drawn if len(shape) > 1 else rng.uniform(0.3, 0.6, shape)
            source.constants[key] = drawn.astype(np.float32)
    if source.nodes[-1].op == "Softmax":
        source = source.pruned(source.nodes[-1].inputs)
    rows = rows_for(model, 1)
    result, folds = fold_norms(source, batch_axis.find_layouts(source, rows, (1, 1)))
    assert (len(folds), sum(bool(fold.into) for fold in folds)) == (norms, folded)
    (ours,), (truth,) = (run_graph(each, rows, 1).values() for each in (result, source))
    assert error(ours, truth) < 1e-5
