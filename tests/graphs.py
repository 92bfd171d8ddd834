"""Test graphs in ONNX's text syntax, and what their true values are."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from batchproof.compiler.onnx_file import input_specs
from batchproof.compiler.pipeline import compile_model
from batchproof.compiler.publish import pack, publish
from batchproof.runtime.session import open_session, run_session
from batchproof.schema.samples import tensor_rows


def graph(signature, body, *, opset=20, seed=0, **weights):
    """A weight given as a tuple is drawn at that shape. `norm=4` gives `g`, `b`, `m` and `v`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} test {signature} {{ {body.replace(';', ' ')} }}")
    rng = np.random.default_rng(seed)
    if channels := weights.pop("norm", None):
        drawn = dict.fromkeys("gbm", (channels,)) | {"v": rng.uniform(0.3, 2, channels)}
        weights = drawn | weights
    for name, value in weights.items():
        value = np.asarray(rng.normal(0, 0.5, value) if isinstance(value, tuple) else value)
        value = value.astype(np.float32) if value.dtype.kind == "f" else value
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model


def simple(shape, body, **weights):
    """A graph from `x`, whose rows have `shape`, to `y`."""
    return graph(f"(float[N,{shape}] x) => (float[] y)", body, **weights)


def rows_for(model, count=48, seed=5):
    return tensor_rows(input_specs(model, {})[0], count, seed)


def plain(model, *, threads=1, optimise=False, **config):
    """The model as onnxruntime runs it, with none of our passes."""
    session = open_session(
        model.SerializeToString(), threads=threads, optimise=optimise, config=config
    )
    return lambda rows: run_session(session, rows)


def in_reference(model, rows):
    reference = ReferenceEvaluator(model)
    return dict(zip(reference.output_names, reference.run(None, rows), strict=True))


def export(model, out, **options):
    return publish(pack(compile_model(model, **options), {}), out)


def error(ours, truth):
    return np.sqrt(np.mean((ours - truth.astype(float)) ** 2) / np.mean(truth.astype(float) ** 2))


def dense():
    return simple(
        96,
        "a = Gemm(x, w1); n = BatchNormalization(a, g, b, m, v); r = Relu(n); y = Gemm(r, w2)",
        w1=(96, 400),
        w2=(400, 7),
        norm=400,
    )


def convolution():
    return simple(
        "64,100",
        "c = Conv(x, w); n = BatchNormalization(c, g, b, m, v); y = Relu(n)",
        w=(32, 64, 5),
        norm=32,
    )


# Graphs whose float32 bits change with the batch in plain onnxruntime, and its settings for that.
UNSTABLE = {
    "dense without prepacking": (dense, {"session.disable_prepacking": "1"}),
    "threaded Conv1d": (convolution, {"threads": 2}),
    "Elu": (lambda: simple(13, "y = Elu(x)"), {}),
    "Softplus": (lambda: simple(13, "y = Softplus(x)"), {}),
    "mean over a middle axis": (
        lambda: simple("50,13", "y = ReduceMean<keepdims=0>(x, axes)", axes=[1]),
        {},
    ),
}
