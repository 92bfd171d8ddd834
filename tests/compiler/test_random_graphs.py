"""Random graphs of supported operators: refused clearly, or right and the same in any grouping."""

import numpy as np
import pytest

from batchproof import BatchproofError, load
from batchproof.errors import ParityError
from batchproof.tensors import changed_rows, join, ragged, take
from tests.graphs import export, graph

WIDTH, LONGEST = 6, 12
# Each step makes `{y}` from tensors `{a}` and `{b}`, which all have the shape [rows, length, 6].
STEPS = [
    *(
        f"{{y}} = {op}({{a}})"
        for op in str.split(
            "Abs Ceil Cos Elu Erf Floor Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax Neg Relu "
            "Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Tanh LpNormalization Mish"
        )
    ),
    *(f"{{y}} = {op}({{a}}, {{b}})" for op in str.split("Add Sub Mul Max Min Mean PRelu")),
    *(f"{{y}} = {op}({{a}}, vector)" for op in str.split("Add Mul Div LayerNormalization")),
    *(
        f"{{y}}_r = Reduce{kind}({{a}}, {axis}); {{y}} = Sub({{b}}, {{y}}_r)"
        for kind in ("Max", "Mean", "Sum", "L2", "LogSumExp")
        for axis in ("last", "along")
    ),
    "{y} = MatMul({a}, matrix)",
    "{y}_p = MatMul({a}, matrix); {y} = Add({y}_p, vector)",
    "{y} = Softmax<axis=1>({a})",
    "{y} = CumSum({a}, one)",
    "{y} = Clip({a}, low, three)",
    "{y} = Pow({a}, three)",
    "{y}_t = Tanh({a}); {y} = Exp({y}_t)",
    "{y}_m = Abs({a}); {y}_s = Add({y}_m, tenth); {y} = Log({y}_s)",
    "{y}_m = Abs({a}); {y} = Sqrt({y}_m)",
    "{y}_s = Div({a}, tenth); {y}_i = Cast<to=7>({y}_s); {y} = Cast<to=1>({y}_i)",
    "{y}_c = Greater({a}, {b}); {y} = Where({y}_c, {a}, vector)",
    "{y}_i = ArgMax<axis=2>({a}); {y}_g = GatherElements<axis=2>({b}, {y}_i);{y} = Add({a}, {y}_g)",
    "{y}_i = ArgMin<axis=2, keepdims=0>({a}); {y} = Gather(matrix, {y}_i)",
    "{y}_v, {y}_i = TopK({a}, all); {y} = Identity({y}_v)",
    "{y}_l, {y}_r = Split<axis=2, num_outputs=2>({a}); {y} = Concat<axis=2>({y}_r, {y}_l)",
    "{y}_t = Transpose<perm=[0,2,1]>({a}); {y}_c = Conv<pads=[1,1]>({y}_t, kernel);"
    "{y} = Transpose<perm=[0,2,1]>({y}_c)",
    "{y}_t = Transpose<perm=[0,2,1]>({a}); {y}_n = BatchNormalization({y}_t, g, b, m, v);"
    "{y} = Transpose<perm=[0,2,1]>({y}_n)",
    "{y}_t = Transpose<perm=[0,2,1]>({b}); {y}_s = MatMul({a}, {y}_t); {y}_w = Softmax({y}_s);"
    "{y} = MatMul({y}_w, {b})",
    "{y}_s = Shape({a}); {y}_f = Reshape({a}, flat); {y}_p = Gemm({y}_f, matrix, vector);"
    "{y} = Reshape({y}_p, {y}_s)",
    "{y} = Softmax<axis=0>({a})",  # It mixes rows.
]
CONSTANTS = {
    **{"vector": (WIDTH,), "matrix": (WIDTH, WIDTH), "kernel": (WIDTH, WIDTH, 3), "norm": WIDTH},
    **{"last": [2], "along": [1], "one": 1, "all": [WIDTH], "flat": [-1, WIDTH]},
    **{"low": -0.5, "three": 3.0, "tenth": 0.1},
}


def random_graph(seed):
    rng, names, body = np.random.default_rng(seed), ["x"], []
    for number in range(rng.integers(2, 8)):
        step = STEPS[rng.integers(len(STEPS))]
        body.append(step.format(y=f"t{number}", a=names[-1], b=rng.choice(names)))
        names.append(f"t{number}")
    signature = f"(float[N,{'L' if seed % 2 else 5},{WIDTH}] x) => (float[] {names[-1]})"
    return graph(signature, ";".join(body), seed=seed, **CONSTANTS)


def mixes_rows(seed):
    softmaxes = (node for node in random_graph(seed).graph.node if node.op_type == "Softmax")
    return any(axis.i == 0 for node in softmaxes for axis in node.attribute)


def outcome(seed, out):
    """The judge is part of export, so a graph that departs from its source raises here."""
    rng, options = np.random.default_rng(seed), {"max_length": LONGEST} if seed % 2 else {}
    try:
        bundle = export(random_graph(seed), out, arithmetic="exact", **options)
    except ParityError:
        raise
    except BatchproofError as error:
        assert str(error).startswith("Cannot export")  # noqa: PT017
        return "refused"
    assert bundle.stats().parity
    lengths = rng.integers(1, LONGEST + 1, 12) if options else [5] * 12
    rows = {"x": ragged(rng.standard_normal((n, WIDTH), np.float32) for n in lengths)}
    model = load(bundle.path, device="cpu", threads=2)

    def run(some):
        return {name: ragged(x) for name, x in model.run(take(rows, some)).items()}

    alone = join([run([row]) for row in range(12)])
    for group in (rng.permutation(12), rng.integers(0, 12, 5), rng.integers(0, 12, 30)):
        assert not changed_rows(run(group), take(alone, group)).any()
    return "exact"


@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 120), marks=pytest.mark.slow)], ids=str
)
def test_a_random_graph_is_right_in_any_grouping_unless_it_mixes_rows(seeds, tmp_path):
    outcomes = {}
    for seed in seeds:
        try:
            outcomes[seed] = outcome(seed, tmp_path / str(seed))
        except Exception as error:
            outcomes[seed] = repr(error)
    assert outcomes == {seed: "refused" if mixes_rows(seed) else "exact" for seed in seeds}
