"""What each stage of the compiler hands to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from batchproof.bundle.manifest import (
    Arithmetic,
    ImageRecipe,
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
    parity: Parity | None  # None if the source answered no row
    nonstandard_rows: int  # on which onnxruntime departs from the standard
    wide_outputs: tuple[str, ...] = ()  # an exact graph's, before their last cast
    split: bool = False
    refused_rows: int = 0  # of those that were tried, for the size of their values
    fallback: tuple[str, ...] = ()  # why it is not exact, if that was not asked for
    precision: Precision = "full"
    kept_wide: bool = False  # whether the rows held values that were too large for bytes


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
    image: ImageRecipe | None = None

    @property
    def notes(self) -> list[str]:
        """What the user should know, beyond what the bundle records."""
        lowered, source, notes = self.lowered, self.traced.source, []
        asked = source.options.precision
        if source.constant_inputs:
            notes.append(
                "Warning: some inputs have one row whatever the batch: "
                f"{', '.join(map(repr, source.constant_inputs))}. They look like constants that "
                "the exporter wrote as inputs, as Keras does with a Normalization layer's mean and "
                "variance. The file does not hold their values, so every row must bring them. To "
                "avoid that, add each to the file as an initializer of the same name, and export "
                "again."
            )
        if row_axes := self.traced.row_axes:
            moved = ", ".join(f"{name!r} from axis {axis}" for name, axis in row_axes.items())
            notes.append(
                f"Warning: outputs have their rows on the first axis, so those of {moved} were "
                "moved there. The other axes keep their order."
            )
        if lowered.nonstandard_rows:
            notes.append(
                f"On {lowered.nonstandard_rows} rows onnxruntime departs from the ONNX standard. "
                "This model follows the standard."
            )
        if lowered.kept_wide:
            what = "some products stay at full precision"
            if lowered.precision == "full":
                what = f"the precision is full, not {asked}"
            notes.append(f"Warning: {what}, since some rows hold values too large for {asked}.")
        elif asked != lowered.precision:
            notes.append(
                f"Warning: the precision is full, not {asked}. This model has no large product "
                "with float32 weights, so bytes would not make it quicker."
            )
        if lowered.split:
            notes.append("Each product is split in three to stay accurate, which is slower.")
        if lowered.refused_rows:
            notes.append(
                f"Warning: {lowered.refused_rows} of the rows that were tried would be refused. "
                "To answer them, export with --arithmetic float32."
            )
        if self.length and not self.length.padding:
            notes.append("Padding changes this model's values, so a run holds rows of one length.")
        return notes
