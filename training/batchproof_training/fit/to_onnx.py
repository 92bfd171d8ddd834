"""The frozen network as ordinary ONNX, with its norms still in place."""

import msgspec
import onnx

from batchproof.bundle.manifest import TABLE_KEY, Table
from batchproof.bundle.signature import trained_output
from batchproof.bundle.stats import STATS_KEY, Stats
from batchproof_training.fit.features import Features
from batchproof_training.fit.loop import Fitted
from batchproof_training.fit.norms import EPS


def source_model(
    fitted: Fitted, features: Features, table: Table, target_scale: tuple[float, float]
) -> onnx.ModelProto:
    """`target_scale` is the mean and spread that a regression's target was standardised by."""
    builder, x = features.new_graph()
    nodes, network = builder.graph.nodes, fitted.network
    *hidden, last = network.layers
    for index, layer in enumerate(hidden):
        bias = [layer.beta] if network.norm == "none" else []  # Otherwise the norm adds it.
        x = x.op("Gemm", layer.weights, *bias)
        nodes[-1].name = f"dense{index + 1}"
        if network.norm == "batch":
            frozen = fitted.statistics[index]
            x = x.op(
                "BatchNormalization",
                layer.gamma,
                layer.beta,
                frozen.mean[0],
                frozen.variance[0],
                epsilon=EPS,
            )
            nodes[-1].name = f"norm{index + 1}"
        elif network.norm == "layer":
            x = x.op("LayerNormalization", layer.gamma, layer.beta, epsilon=EPS)
            nodes[-1].name = f"norm{index + 1}"
        x = x.op("Relu")

    if table.classes:
        x = x.op("Gemm", last.weights, last.beta).op("Softmax")
    else:
        mean, spread = target_scale
        x = x.op("Gemm", last.weights * spread, last.beta * spread + mean)
    output = trained_output(table)
    builder.name_output(x, output.name)
    return builder.graph.to_model([output])


def describe(model: onnx.ModelProto, table: Table, stats: Stats) -> None:
    """Store the columns and statistics in the file, so that it can be exported again alone."""
    carried = {TABLE_KEY: table, STATS_KEY: stats}
    onnx.helper.set_model_props(
        model, {k: msgspec.json.encode(v).decode() for k, v in carried.items()}
    )
