"""A small graph for each use of each operator that has an exact form."""

from functools import partial

import numpy as np
import onnx

from batchproof.compiler.operators import EXACT_OPERATORS
from tests import classic
from tests.graphs import graph, simple


def case(shape, body, **weights):
    return partial(simple, shape, body, **weights)


def large_layers(**weights):
    body = "a = Gemm(x, w1, b1); r = Relu(a); c = Gemm(r, w2, b2); s = Relu(c); y = Gemm(s, w3)"
    shapes = {"w1": (200, 200), "b1": (200,), "w2": (200, 170), "b2": (1, 170), "w3": (170, 3)}
    return simple(200, body, **shapes | weights)


_IMAGE = "4,9,8"


def recurrent(op, gates, options="", more="", **weights):
    """Five steps of three values, through a layer of four in each direction."""
    both = 2 if "bidirectional" in options else 1
    body = (
        "t = Transpose<perm=[1,0,2]>(x); "
        f"all, last = {op}<hidden_size=4{options}>(t, w, r, c{more}); "
        "a = Add(all, last); y = Transpose<perm=[2,0,1,3]>(a)"
    )
    shapes = {"w": (both, 4 * gates, 3), "r": (both, 4 * gates, 4), "c": (both, 8 * gates)}
    return case("5,3", body, **shapes, **weights)


def resized(options, scales):
    return case(_IMAGE, f"y = Resize<{options}>(x, , scales)", scales=[1.0, 1, *scales])


_BOTH_WAYS = ', direction="bidirectional"'

CASES = {
    **classic.CASES,
    "RNN": recurrent("RNN", 1, ', direction="reverse", activations=["Relu"]'),
    "GRU": recurrent("GRU", 3, _BOTH_WAYS),
    "GRU as PyTorch has it": recurrent("GRU", 3, ", linear_before_reset=1"),
    "LSTM": recurrent("LSTM", 4, _BOTH_WAYS),
    "LSTM with lengths": case(
        "5,3",
        "p = ReduceMax<keepdims=0>(x, axes); q = Clip(p, low, high); s = Mul(q, two); "
        "n = Cast<to=6>(s); t = Transpose<perm=[1,0,2]>(x); "
        f"all, h, c = LSTM<hidden_size=4{_BOTH_WAYS}>(t, w, r, , n); a = Sum(all, h, c); "
        "y = Transpose<perm=[2,0,1,3]>(a)",
        w=(2, 16, 3),
        r=(2, 16, 4),
        axes=[1, 2],
        low=0.5,
        high=2.5,
        two=2.0,
    ),
    "Resize nearest": resized('coordinate_transformation_mode="asymmetric"', [2, 1.5]),
    "Resize linear": resized('mode="linear"', [2, 0.5]),
    "Resize cubic": resized('mode="cubic", coordinate_transformation_mode="align_corners"', [2, 3]),
    "Resize antialiased": resized('mode="linear", antialias=1', [0.4, 0.5]),
    "ConvTranspose": case(
        _IMAGE, "y = ConvTranspose<strides=[2,2]>(x, w, c)", w=(4, 3, 2, 2), c=(3,)
    ),
    "ConvTranspose grouped padded": case(
        "4,6",
        "y = ConvTranspose<strides=[3], pads=[4,1], group=2, output_padding=[1]>(x, w)",
        w=(4, 3, 3),
    ),
    "RMSNormalization": case("3,7", "y = RMSNormalization(x, s)", s=(7,), opset=23),
    "GroupNormalization": case(
        _IMAGE, "y = GroupNormalization<num_groups=2>(x, s, c)", s=(4,), c=(4,), opset=21
    ),
    "InstanceNormalization": case("4,6", "y = InstanceNormalization(x, s, c)", s=(4,), c=(4,)),
    "LpNormalization": case(7, "a = LpNormalization(x); y = LpNormalization<p=1>(a)"),
    "Attention": case("2,5,4", "y = Attention<is_causal=1>(x, x, x)", opset=23),
    "sequence first": case(
        "5,8",
        "t = Transpose<perm=[1,0,2]>(x); f = Reshape(t, flat); p = MatMul(f, w); "
        "h = Reshape(p, heads); q = Transpose<perm=[1,0,2]>(h); k = Transpose<perm=[1,2,0]>(h); "
        "s = MatMul(q, k); a = Softmax(s); v = MatMul(a, q); y = Reshape(v, rows)",
        flat=[-1, 8],
        w=(8, 8),
        heads=[5, -1, 4],
        rows=[-1, 2, 5, 4],
    ),
    "Exp and Log": case(9, "e = Exp(x); a = Add(e, k); l = Log(a); y = Add(l, e)", k=0.01),
    "Pow": case(
        4,
        "a = Abs(x); p = Pow(a, k); q = Pow(x, whole); r = Pow(base, x); y = Sum(p, q, r)",
        k=1.7,
        whole=[0.0, 1, 2, 3],
        base=2.5,
    ),
    "TopK with ties": partial(
        graph,
        "(float[N,9,2] x) => (float[] y, int64[] places, float[] picked)",
        "r = Round(x); y, places = TopK<axis=1>(r, k); picked = GatherElements<axis=1>(x, places)",
        k=[6],
    ),
    "CumSum": case("7,3", "a = CumSum(x, k); y = CumSum<exclusive=1, reverse=1>(a, k)", k=1),
    "large layers behind a spelled-out layer norm and Gelu": case(
        "3,190",
        "m = ReduceMean(x, last); c = Sub(x, m); q = Pow(c, two); v = ReduceMean(q, last); "
        "e = Add(v, eps); d = Sqrt(e); n = Div(c, d); p = MatMul(n, w); a = Add(p, bias); "
        "s = Div(a, root); f = Erf(s); g = Add(f, one); h = Mul(a, g); u = Mul(h, half); "
        "y = MatMul(u, w)",
        **{"last": [-1], "two": 2.0, "eps": 1e-5, "root": 2**0.5, "one": 1.0, "half": 0.5},
        w=(190, 190),
        bias=(190,),
    ),
    "a class token": case(
        "3,4",
        "n = Shape<end=1>(x); s = Concat<axis=0>(n, rest); t = Expand(token, s); "
        "z = ConstantOfShape(s); y = Concat<axis=1>(t, x, z)",
        token=(1, 1, 4),
        rest=[1, 4],
    ),
    "each row's own token": case(
        "5,3",
        "z = Size(x); n = Div(z, size); r = Range(zero, n, one); u = Unsqueeze(r, axes); "
        "m = ReduceMax<keepdims=0>(x, last); p = ArgMax<axis=1>(m); i = Concat<axis=1>(u, p); "
        "y = GatherND(x, i)",
        size=15,
        zero=0,
        one=1,
        axes=[1],
        last=[2],
    ),
    "more moves": case(
        "4,4,4",
        "d = DepthToSpace<blocksize=2>(x); t = Trilu(d); s = SpaceToDepth<blocksize=4>(t); "
        "u = Unsqueeze(s, axes); y = Squeeze(u, axes)",
        axes=[1],
    ),
    "whole numbers": partial(
        graph,
        "(float[N,6] x) => (int64[] y, bool[] odd)",
        "s = Mul(x, k); i = Cast<to=7>(s); m = Mod(i, two); c = CumSum(i, one); y = Pow(c, two); "
        "a = Cast<to=9>(m); b = Less(x, k); odd = Xor(a, b)",
        k=4.0,
        one=1,
        two=2,
    ),
    **{
        op: case(13, f"s = Mul(x, k); y = {op}(s)", k=4.0)
        for op in ("Gelu", "Sigmoid", "Softmax", "Softplus", "Tanh")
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


def example(op, *, from_rows=("x",), before="", after="", **weights):
    """An operator's own example. `before` makes each input in `from_rows` of `given_NAME`."""
    known = EXACT_OPERATORS[op].example
    shapes = {name: ",".join(map(str, ["N", *known.inputs[name]])) for name in from_rows}
    prefix = "given_" if before else ""
    signature = ", ".join(f"float[{shape}] {prefix}{name}" for name, shape in shapes.items())
    constants = {name: x for name, x in known.inputs.items() if name not in from_rows}
    body, output = f"{before} {known.body} {after}", "out" if after else "y"
    model = graph(
        f"({signature}) => (float[] {output})", body, opset=known.opset, **constants, **weights
    )
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    model.graph.output[0].ClearField("type")
    model.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(model).graph.output[0])
    return model


def _with_the_other_examples(cases):
    """So each operator has a case, whether or not one is written here."""
    tried = {node.op_type for build in cases.values() for node in build().graph.node}
    return cases | {op: partial(example, op) for op in EXACT_OPERATORS if op not in tried}


CASES = _with_the_other_examples(CASES)

# Graphs whose products are large enough for bytes.
NARROW_CASES = {
    "dense": large_layers,
    "convolution": case(
        "16,9,8",
        "a = Conv<pads=[1,1,1,1]>(x, w, c); r = Relu(a); p = MaxPool<kernel_shape=[2,2]>(r); "
        "y = Conv<strides=[2,2]>(p, v)",
        w=(32, 16, 3, 3),
        c=(32,),
        v=(40, 32, 2, 2),
    ),
    "odd sizes": case(
        "3,11,11",
        "a = Conv(x, w); f = Flatten(a); y = MatMul(f, v)",
        w=(57, 3, 5, 5),
        v=(57 * 49, 13),
    ),
    "attention": case(
        "12,64",
        "n = LayerNormalization(x, gain); q = MatMul(n, wq); k = MatMul(n, wk); v = MatMul(n, wv); "
        "t = Transpose<perm=[0,2,1]>(k); s = MatMul(q, t); d = Div(s, scale); a = Softmax(d); "
        "m = MatMul(a, v); r = Add(m, v); l = LayerNormalization(r, gain); u = MatMul(l, wq); "
        "y = Gelu(u)",
        **dict.fromkeys(["wq", "wk", "wv"], (64, 64)),
        gain=(64,),
        scale=32.0,
    ),
}
