"""What the user asked of the compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from batchproof.bundle.manifest import Arithmetic, Precision, Table
from batchproof.compiler.onnx_file import Shapes
from batchproof.tensors import Array, Tensors


@dataclass(frozen=True)
class Dense:
    """A layer after the pooling."""

    weights: Array
    bias: Array
    activation: str
    residual: Array | None = None  # the weights of a branch from its input, added at the end


@dataclass(frozen=True)
class LayerNorm:
    """A layer after the pooling."""

    scale: Array
    bias: Array


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. None leaves the choice to export."""

    arithmetic: Arithmetic | None = None
    precision: Precision = "full"
    run_rows: int | None = None
    rows: Tensors | None = None  # real ones, which freeze live norms and measure the error
    shapes: Shapes | None = None
    table: Table | None = None  # the columns, where more is known of them than the graph tells
    max_length: int | None = None  # of the one axis that inputs may leave open
    # What is added after the model, in this order.
    pooling: Literal["mean", "cls", "last", "max"] | None = None
    dense: Sequence[Dense | LayerNorm] = ()
    normalize: bool = False
    keep_dimensions: int | None = None
    activation: str | None = None  # of a classifier's logits
    without_labels: bool = False  # whether outputs of whole numbers go, since a threshold decides
    progress: Callable[[str], object] = str  # is told of each stage as it starts
