"""The contents of a bundle's `manifest.json`."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import msgspec
import numpy as np

from batchproof.tensors import Array, OpenAxes, Tensors, cut

FORMAT = 4

Arithmetic = Literal["exact", "float32"]
# The bits that an exact model gives to each side of a large product: about 24, 16 or 8.
Precision = Literal["full", "int16", "int8"]
Label = str | int

PROMISES: dict[Arithmetic, str] = {
    "exact": "the same bits in any batch, with any thread count, on any machine",
    "float32": "the same bits in any batch, on one machine and runtime build",
}

# A graph carries these fields of its manifest in its metadata, so that its hash covers them.
CARRIED = {name: f"batchproof.{name}" for name in ("table", "prediction", "text", "image")}
TABLE_KEY = CARRIED["table"]
# It carries the SHA-256 of these files too, for the same reason.
CARRIED_FILES = {"tokenizer.json": "batchproof.tokenizer", "reasons.msgpack": "batchproof.reasons"}
# The output that counts how many of the manifest's `checks` a row passed before it failed one.
PASSED = "batchproof.passed"


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """One input column. Its `kind` says what the input tensor holds for it.

    number: the value. category: its index, or NaN if it is missing. A trained model knows one
    however it is spelled, and an imported one only as it is. text: the index, in place of an ONNX
    file's text input. code: the value, where an ONNX file's categories are numbers.
    """

    name: str
    kind: Literal["number", "category", "text", "code"]
    categories: tuple[str, ...] = ()
    missing: bool = True  # whether NaN may stand for a missing value
    closed: bool = False  # whether a value outside `categories` is an error
    index_into: int = 0  # the number of entries that the value picks from, as in an embedding
    markers: tuple[str, ...] | None = None  # the table's `missing`: a cell is read by its column
    binary: bool = False  # whether a number was always 0 or 1, and so takes false and true
    verbatim: bool = False  # whether categories are codes, among which 250.1 is not 250.10
    rare: bytes = b""  # a CRC-32 of each category that was seen, but too seldom to be kept
    whole: bool = False  # whether a number is a code, so that a fraction is an error
    unnamed: bytes = b""  # a CRC-32 of each category that is kept, but too rare to be spelled

    @property
    def categorical(self) -> bool:
        return bool(self.categories or self.unnamed)


class Table(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a model reads rows. The columns fill its inputs in order, each input's row flattened.

    A regression has no classes, and an imported model has no target either.
    """

    columns: tuple[Column, ...]
    target: str
    classes: tuple[Label, ...]
    # Every column of the training or calibration file: how a file with no header is understood.
    layout: tuple[str, ...]
    imported: bool = False
    # If not, the columns are called after their places, as `X[3]`, and files are read by position.
    named: bool = True
    # Of two classes: the index of the positive one, and the probability from which it is predicted.
    threshold: tuple[int, float] | None = None
    # What marks a missing value besides an empty cell, if not the usual words.
    missing: tuple[str, ...] | None = None
    # Of two classes: the index of the one that `train --positive` named.
    positive: int | None = None


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an imported model predicts: one of `classes` or, if there are none, a value."""

    output: str  # the tensor with a score for each class, or with the value
    # alone: answers have the form of a trained model's. first: the class is the `prediction`, and
    # the outputs follow. beside: the first output stays the `prediction`.
    form: Literal["alone", "first", "beside"]
    classes: tuple[Label, ...] = ()
    probabilities: bool = True  # whether the scores are
    positive: int | None = None  # the index of the class that is decided on
    threshold: float | None = None  # the probability from which that class is predicted


class Text(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a model with a tokenizer is to be asked."""

    prompts: dict[str, str] = {}  # what is put before a text, by name
    default_prompt: str | None = None
    pairs: bool | None = None  # whether it takes only pairs, as a reranker does. None: not known.
    normalized: bool = False  # whether its embeddings have a length of 1
    dimensions: tuple[int, ...] = ()  # the shorter sizes that its embeddings were trained for


class ImageRecipe(msgspec.Struct, frozen=True):
    """How an image file becomes a row. The last step, with `mean` and `std`, is in the graph."""

    resize: int | tuple[int, int]  # the shorter side, or the height and width to stretch it to
    crop: tuple[int, int]  # the height and width that are kept, from the middle
    resample: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    # Where the crop starts if it leaves an odd margin: as in torchvision, or as in transformers.
    margin: Literal["round", "floor"]
    mean: tuple[float, ...]  # of each channel, on a scale from 0 to 1
    std: tuple[float, ...]

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.crop, self.channels)


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output. `shape` is that of one row; `labels` is the text of an index output."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    labels: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """The values in a row, counting an open length as 1."""
        return abs(math.prod(self.shape))

    @property
    def is_open(self) -> bool:
        return -1 in self.shape

    @property
    def holds_pixels(self) -> bool:
        return self.dtype == "uint8" and len(self.shape) == 3

    def at(self, length: int) -> "TensorSpec":
        """The spec of rows that have this length."""
        shape = tuple(length if size == -1 else size for size in self.shape)
        return msgspec.structs.replace(self, shape=shape)

    @property
    def row_bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def rows_from(self, data: bytes | memoryview) -> Array:
        """Rows of this tensor from their little-endian bytes."""
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape)


def open_axes(specs: Sequence[TensorSpec]) -> OpenAxes:
    return {
        spec.name: tuple(axis for axis, size in enumerate(spec.shape) if size == -1)
        for spec in specs
        if spec.is_open
    }


def text_inputs(inputs: Sequence[TensorSpec], table: Table | None) -> set[str]:
    """The inputs that users fill with text, and that the graph takes as indices."""
    starts = zip(inputs, accumulate((spec.size for spec in inputs), initial=0), strict=False)
    return {spec.name for spec, at in starts if table and table.columns[at].kind == "text"}


class Length(msgspec.Struct, frozen=True):
    """The axis that inputs leave open. It is -1 in their shapes, and in those of outputs."""

    shortest: int
    longest: int
    # Whether zeros after a row leave its answer alone. If not, only rows of one length share a run.
    padding: bool
    # The inputs that tell a row from its padding. A row needs a value above zero in each, or other
    # than zero if it holds floats.
    masks: tuple[str, ...]
    # How many places, over all its rows, a run should have.
    run_places: int


class Probe(msgspec.Struct, frozen=True, omit_defaults=True):
    """Generated rows and the outputs that they gave at export, as raw bytes by tensor name."""

    inputs: dict[str, bytes]
    outputs: dict[str, bytes]
    # The shape of a row in each tensor that has an open size.
    shapes: dict[str, tuple[int, ...]] = {}
    # For a model of images: some made-up files, and the SHA-256 of the pixels that they gave.
    images: tuple[bytes, ...] = ()
    pixels: str = ""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    arithmetic: Arithmetic
    # float32: every run is padded to this many rows. exact: a run holds at most this many.
    run_rows: int
    # RMS error against the unfolded network in float64, relative to the outputs' RMS.
    error: float
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    table: Table | None
    files: dict[str, str]  # name -> SHA-256
    probe: Probe
    # What the graph checks of each row, as the message for a row that fails.
    checks: tuple[str, ...] = ()
    length: Length | None = None
    tokenizer: bool = False  # whether the bundle has one, and so takes text
    prediction: Prediction | None = None
    text: Text | None = None
    precision: Precision = "full"
    image: ImageRecipe | None = None

    @property
    def open_inputs(self) -> OpenAxes:
        return open_axes(self.inputs)

    @property
    def open_outputs(self) -> OpenAxes:
        return open_axes(self.outputs)

    @property
    def graph_outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs that users see and, if the graph checks rows, its verdicts."""
        verdicts = TensorSpec(PASSED, "int32", ())
        return (*self.outputs, verdicts) if self.checks else self.outputs

    def probe_rows(self) -> tuple[Tensors, Tensors]:
        """The probe's inputs and its expected outputs."""

        def read(specs: Sequence[TensorSpec], stored: dict[str, bytes]) -> Tensors:
            rows = {}
            for spec in specs:
                shape = self.probe.shapes[spec.name] if spec.is_open else spec.shape
                rows[spec.name] = TensorSpec(spec.name, spec.dtype, shape).rows_from(
                    stored[spec.name]
                )
            return cut(rows, open_axes(specs))

        return read(self.inputs, self.probe.inputs), read(self.graph_outputs, self.probe.outputs)
