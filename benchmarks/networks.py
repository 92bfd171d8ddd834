"""The networks that speed is measured on."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from batchproof.bundle.folder import SOURCE, Bundle
from batchproof.compiler.export import export_model
from batchproof.runtime.session import open_session
from batchproof.tensors import Array
from batchproof_training.demo import breast_cancer

READY = Path(__file__).parents[1] / "models" / "breast-cancer" / "1"
SMALL, IMPORTED, LARGE = "30-64-64-2", "30-64-64-2 imported", "784-1024-1024-10"


@dataclass(frozen=True)
class Network:
    """An ONNX file with its batch norms in place, as a peer would be given it, and rows for it."""

    name: str
    source: Path
    rows: Array

    def export(self, kind: str) -> Bundle:
        """`kind` is an arithmetic or a precision."""
        option: dict[str, Any] = {"precision" if kind.startswith("int") else "arithmetic": kind}
        return export_model(self.source, self.source.parent / kind / "model", **option)[0]

    def answers(self) -> Array:
        return open_session(self.source.read_bytes()).run(None, {"features": self.rows})[0]


def build(name: str, folder: Path) -> Network:
    """The small network is the ready bundle's, with its real rows. Others have random weights."""
    source = folder / name / SOURCE
    source.parent.mkdir(parents=True)
    if name == SMALL:
        source.write_bytes((READY / SOURCE).read_bytes())
        rows = np.column_stack(list(breast_cancer().values())[:-1])
    else:
        widths = [int(width) for width in name.split()[0].split("-")]
        onnx.save(random_network(widths), source)
        rows = np.random.default_rng(1).standard_normal((1024, widths[0])).round(4)
    return Network(name, source, rows.astype(np.float32))


def random_network(widths: list[int]) -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    nodes, weights, x = [], [], "features"

    def add(op: str, *constants: Array) -> str:
        names = [f"w{len(weights) + index}" for index in range(len(constants))]
        weights.extend(map(numpy_helper.from_array, (c.astype("f") for c in constants), names))
        nodes.append(helper.make_node(op, [x, *names], [f"{op}{len(nodes)}"]))
        return nodes[-1].output[0]

    for index, (inputs, outputs) in enumerate(pairwise(widths), start=2):
        x = add("Gemm", rng.normal(0, inputs**-0.5, (inputs, outputs)), rng.normal(0, 0.1, outputs))
        if index < len(widths):
            gamma, variance = rng.uniform(0.5, 1.5, (2, outputs))
            x = add("BatchNormalization", gamma, *rng.normal(0, 0.1, (2, outputs)), variance)
            x = add("Relu")
    nodes.append(helper.make_node("Softmax", [x], ["probabilities"]))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])]
        for name, width in (("features", widths[0]), ("probabilities", widths[-1]))
    ]
    graph = helper.make_graph(nodes, "network", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
