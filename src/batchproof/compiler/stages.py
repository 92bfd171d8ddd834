"""What each stage of the compiler hands to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from batchproof.bundle.manifest import (
    Arithmetic,
    Length,
    Precision,
    Prediction,
    Table,
    TensorSpec,
    Text,
)
from batchproof.bundle.stats import NormStats, Parity, Stats
from batchproof.compiler.analysis.sample_rows import SampleRows
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.options import Options
from batchproof.tensors import Array, Tensors


@dataclass(frozen=True)
class Source:
    """The user's model as a plain graph."""

    options: Options
    file: Path | onnx.ModelProto  # untouched, for the judge
    graph: Graph
    table: Table | None
    stats: Stats
    fixed_batch: int | None  # the batch size that the file fixes
    empty_inputs: list[TensorSpec]  # those with no values, which the graph no longer takes
    constant_inputs: list[str]  # those that look like constants which the exporter left out


@dataclass(frozen=True)
class Traced:
    """A frozen graph that takes any number of rows and keeps them apart. Its norms are in place."""

    source: Source
    graph: Graph
    layouts: Layouts
    outputs: list[TensorSpec]
    rows: SampleRows
    run_rows: int
    shortest: int  # of an open length
    row_axes: Mapping[str, int]  # in the source, for the outputs whose rows had to be put first
    # The mean and variance that real rows gave to each live norm, by its output.
    frozen: Mapping[str, tuple[Array, Array]]


@dataclass(frozen=True)
class Folded:
    """The same values from a graph with no batch norm, which checks its own indices."""

    traced: Traced
    graph: Graph
    norms: tuple[NormStats, ...]
    truth: Tensors  # the unfolded graph's outputs for `rows.sample`, in float64
    float32_reference: tuple[str, ...]  # the operators that had to run in float32 for that


@dataclass(frozen=True)
class Lowered:
    """The graph to serve, in the arithmetic that was chosen, and how it did in the checks."""

    graph: Graph
    arithmetic: Arithmetic
    error: float
    parity: Parity | None
    nonstandard_rows: int  # on which onnxruntime departs from the standard
    wide_outputs: tuple[str, ...] = ()  # an exact graph's, before their last cast
    split: bool = False
    refused_rows: int = 0  # of the sample
    fallback: tuple[str, ...] = ()  # why it is not exact, if that was not asked for
    precision: Precision = "full"


@dataclass(frozen=True)
class Compiled:
    """All that a bundle is made of."""

    traced: Traced
    lowered: Lowered
    length: Length | None
    run_rows: int
    table: Table | None
    stats: Stats
    answers: Tensors  # the source's outputs for the sample, in float64
    prediction: Prediction | None = None
    text: Text | None = None

    @property
    def notes(self) -> list[str]:
        """What the user should know, beyond what the bundle records."""
        lowered, constants = self.lowered, ", ".join(map(repr, self.traced.source.constant_inputs))
        asked = self.traced.source.options.precision
        moved = ", ".join(f"{name!r} from axis {n}" for name, n in self.traced.row_axes.items())
        notes = {
            f"Warning: some inputs have one row whatever the batch: {constants}. "
            "They look like constants that the exporter wrote as inputs, as Keras does with a "
            "Normalization layer's mean and variance. The file does not hold their values, so "
            "every row must bring them. To avoid that, add each to the file as an initializer of "
            "the same name, and export again.": constants,
            f"Warning: outputs have their rows on the first axis, so those of {moved} were moved "
            "there. The other axes keep their order.": moved,
            f"On {lowered.nonstandard_rows} rows onnxruntime departs from the ONNX standard. This "
            "model follows the standard.": lowered.nonstandard_rows,
            f"Warning: the precision is full, not {asked}. This model has no large product "
            "with float32 weights, so bytes would not make it quicker.": asked != lowered.precision,
            "Each product is split in three to stay accurate, which is slower.": lowered.split,
            f"{lowered.refused_rows} of the rows that were tried would be refused.": (
                lowered.refused_rows
            ),
            "Padding changes this model's values, so a run holds rows of one length.": (
                self.length and not self.length.padding
            ),
        }
        return [note for note, applies in notes.items() if applies]
