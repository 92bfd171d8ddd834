"""A model on its way to a bundle: what export's passes read and write."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import onnx

from batchproof.bundle.manifest import Arithmetic, Length, Table, TensorSpec
from batchproof.bundle.stats import Stats
from batchproof.compiler.analysis.layout import Layouts
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.onnx_file import Shapes
from batchproof.errors import BatchproofError
from batchproof.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. None leaves the choice to export."""

    arithmetic: Arithmetic | None = None
    run_rows: int | None = None
    rows: Tensors | None = None  # real ones, which freeze live norms and measure the error
    shapes: Shapes | None = None
    table: Table | None = None  # the columns, where more is known of them than the graph tells
    max_length: int | None = None  # of the one axis that inputs may leave open
    pooling: Literal["mean", "cls"] | None = None
    normalize: bool = False
    progress: Callable[[str], object] = str  # is told of each pass as it starts

    def __post_init__(self) -> None:
        if self.arithmetic not in (None, *get_args(Arithmetic)):
            raise BatchproofError(f"The arithmetic is exact or float32, not {self.arithmetic!r}.")
        if self.run_rows is not None and not 1 <= self.run_rows <= 65536:
            raise BatchproofError(f"A run has between 1 and 65536 rows, not {self.run_rows}.")
        if self.max_length is not None and not 1 <= self.max_length <= 2**20:
            raise BatchproofError(
                f"The longest length is from 1 to {2**20}, not {self.max_length}."
            )


@dataclass
class Draft:
    options: Options
    file: Path | onnx.ModelProto  # untouched, for the judge
    table: Table | None
    stats: Stats
    empty: list[TensorSpec]  # inputs with no values, which the graph no longer takes
    baked: int | None  # the batch size that the file fixes
    source: Graph  # the user's model: tidied and frozen, but never folded
    notes: list[str] = field(default_factory=list)
    norm_counts: dict[str, int] = field(default_factory=dict)
    length: Length | None = None

    # Set by `prepare`.
    generated: Tensors = field(init=False)
    sample: Tensors = field(init=False)  # real rows if there are any, else `generated`
    layouts: Layouts = field(init=False)
    outputs: list[TensorSpec] = field(init=False)
    run_rows: int = field(init=False)

    # Set by the fold, and by the choice of arithmetic.
    truth: Tensors = field(init=False)  # the source's outputs on `sample`, in float64
    served: Graph = field(init=False)
    arithmetic: Arithmetic = field(init=False)
    error: float = field(init=False)
    wide_outputs: list[str] = field(
        default_factory=list
    )  # an exact graph's, before their last cast
