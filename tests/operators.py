"""A small graph for each use of each operator that has an exact form."""

from functools import partial

import numpy as np

from tests.graphs import graph, simple


def case(shape, body, **weights):
    return partial(simple, shape, body, **weights)


def large_layers(**weights):
    body = "a = Gemm(x, w1, b1); r = Relu(a); c = Gemm(r, w2, b2); s = Relu(c); y = Gemm(s, w3)"
    shapes = {"w1": (200, 200), "b1": (200,), "w2": (200, 170), "b2": (1, 170), "w3": (170, 3)}
    return simple(200, body, **shapes | weights)


_PLAIN = "Abs Ceil Elu Erf Floor Gelu HardSigmoid HardSwish LeakyRelu Neg Relu Round Selu Sigmoid "
_PLAIN += "Softplus Softsign Tanh Softmax LogSoftmax"
_REDUCTIONS = ["L2", "Max", "Mean", "Min", "Sum", "SumSquare"]
_IMAGE = "4,9,8"

CASES = {
    **{op: case(13, f"s = Mul(x, k); y = {op}(s)", k=4.0) for op in _PLAIN.split()},
    **{
        f"Reduce{op}": case("5,7", f"y = Reduce{op}<keepdims=0>(x, axes)", axes=[1])
        for op in _REDUCTIONS
    },
    "Gelu by tanh": case(13, 'y = Gelu<approximate="tanh">(x)'),
    "Softmax on a middle axis": case("5,7", "y = Softmax<axis=1>(x)"),
    "PRelu": case(5, "y = PRelu(x, s)", s=(5,)),
    "Relu then Clip": case(13, "r = Relu(x); y = Clip(r, low, high)", low=0.25, high=1.5),
    "Gemm": case(6, "y = Gemm<alpha=0.7, beta=-2.0, transB=1>(x, w, c)", w=(4, 6), c=(4,)),
    "large layers": large_layers,
    "large layers with uneven channels": partial(
        large_layers,
        w2=np.random.default_rng(0).normal(size=(200, 170)) * np.logspace(-5, 0, 200)[:, None],
    ),
    "large residual": case(
        200, "a = MatMul(x, w); r = Relu(a); c = MatMul(r, w); y = Add(c, r)", w=(200, 200)
    ),
    "MatMul of rank 4": case("2,3,6", "y = MatMul(x, w)", w=(6, 4)),
    "MatMul by stacked weights": case("2,3,6", "y = MatMul(x, w)", w=(2, 6, 4)),
    "MatMul by a vector": case("3,6", "y = MatMul(x, w)", w=(6,)),
    "MatMul from the left": case("6,3", "y = MatMul(w, x)", w=(4, 6)),
    "MatMul then a scalar": case(6, "p = MatMul(x, w); y = Mul(p, k)", w=(6, 4), k=0.3),
    "attention": case(
        "5,8",
        "t = Transpose<perm=[0,2,1]>(x); s = MatMul(x, t); p = Softmax(s); y = MatMul(p, x)",
    ),
    "Conv 1-D": case("3,20", "y = Conv<pads=[1,2], strides=[2]>(x, w, c)", w=(5, 3, 4), c=(5,)),
    "Conv 2-D": case(_IMAGE, "y = Conv<pads=[1,1,1,1]>(x, w)", w=(5, 4, 3, 3)),
    "Conv 3-D": case("2,4,5,4", "y = Conv(x, w)", w=(3, 2, 2, 3, 2)),
    "Conv strided dilated grouped": case(
        _IMAGE, "y = Conv<strides=[2,1], dilations=[1,2], group=2>(x, w)", w=(6, 2, 3, 2)
    ),
    "Conv depthwise same": case(
        _IMAGE, 'y = Conv<auto_pad="SAME_LOWER", strides=[2,2], group=4>(x, w)', w=(4, 1, 2, 3)
    ),
    "MaxPool": case(
        _IMAGE, "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"
    ),
    "AveragePool": case(_IMAGE, "y = AveragePool<kernel_shape=[3,2], pads=[1,0,1,1]>(x)"),
    "AveragePool with padding": case(
        _IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)"
    ),
    "global pools": case(_IMAGE, "a = GlobalAveragePool(x); m = GlobalMaxPool(x); y = Sub(a, m)"),
    "LayerNormalization": case("3,7", "y = LayerNormalization(x, s, c)", s=(7,), c=(7,)),
    "arithmetic": case(
        5,
        "a = Abs(x); p = Add(a, one); s = Sqrt(p); r = Reciprocal(s); m = Mul(r, x); "
        "d = Div(m, p); q = Pow(d, two); hi = Max(q, x); lo = Min(hi, one); t = Sum(lo, x, a); "
        "y = Mean(t, x)",
        one=1.0,
        two=2.0,
    ),
    "comparisons": case(
        5,
        "a = Greater(x, k); c = Less(x, h); d = GreaterOrEqual(x, h); e = LessOrEqual(x, k); "
        "f = And(a, c); i = Or(d, e); j = Not(i); n = IsNaN(x); q = Equal(x, k); o = Or(n, q); "
        "p = Or(o, f); u = Cast<to=1>(j); z = CastLike(p, x); s = Add(u, z); y = Where(p, s, x)",
        k=-0.5,
        h=0.5,
    ),
    "shapes": case(
        "4,6",
        "a, c = Split<axis=1, num_outputs=2>(x); j = Concat<axis=2>(c, a); i = Identity(j); "
        "p = Pad(i, pads); s = Slice(p, one, nine, two); t = Tile(s, tiles); "
        "k = Gather<axis=2>(t, picks); u = Unsqueeze(k, one); e = Expand(u, wide); "
        "f = Flatten(e); y = Reshape(f, target)",
        pads=[0, 0, 1, 0, 0, 2],
        one=[1],
        two=[2],
        nine=[9],
        tiles=[1, 2, 1],
        picks=[5, 0, 2],
        wide=[1, 2, 1, 1],
        target=[0, 3, -1],
    ),
    "labels": partial(
        graph,
        "(float[N,5] x, int64[N] item) => (int64[N,1] most, int64[N,1] least, float[N,5] y)",
        "e = Gather(table, item); y = Add(x, e); most = ArgMax<axis=1>(y); "
        "least = ArgMin<axis=1>(y)",
        table=(2, 5),
    ),
    "integer input": partial(
        graph, "(int32[N,6] x) => (float[] y)", "f = Cast<to=1>(x); y = MatMul(f, w)", w=(6, 3)
    ),
}
