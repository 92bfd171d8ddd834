"""What the user asked of the compiler."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from batchproof.bundle.decision import Threshold, cutoff_of, read_threshold
from batchproof.bundle.manifest import Arithmetic, Label, Precision, Table
from batchproof.compiler.onnx_file import Shapes
from batchproof.errors import BatchproofError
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

    def __post_init__(self) -> None:
        if self.arithmetic not in (None, *get_args(Arithmetic)):
            raise BatchproofError(f"The arithmetic is exact or float32, not {self.arithmetic!r}.")
        if self.precision not in get_args(Precision):
            raise BatchproofError(f"The precision is full, int16 or int8, not {self.precision!r}.")
        if self.precision != "full" and self.arithmetic == "float32":
            raise BatchproofError("--precision is for exact arithmetic, and not for float32.")
        if self.pooling not in (None, "mean", "cls", "last", "max"):
            raise BatchproofError(f"The pooling is mean, cls or last, not {self.pooling!r}.")
        if self.run_rows is not None and not 1 <= self.run_rows <= 65536:
            raise BatchproofError(f"A run has between 1 and 65536 rows, not {self.run_rows}.")
        if self.max_length is not None and not 1 <= self.max_length <= 2**20:
            raise BatchproofError(
                f"The longest length is from 1 to {2**20}, not {self.max_length}."
            )


@dataclass(kw_only=True)
class ExportOptions:
    """Those of `batchproof export`. None leaves the choice to the model's files, or to export."""

    arithmetic: Arithmetic | None = None
    precision: Precision = "full"
    shapes: Shapes | None = None
    run_rows: int | None = None
    max_length: int | None = None
    pooling: Literal["mean", "cls", "last"] | None = None
    normalize: bool = False
    columns: Sequence[str] = ()
    ignore: Sequence[str] = ()
    expected: Sequence[str] = ()
    missing: Sequence[str] | None = None
    classes: Sequence[Label] = ()
    positive: Label | None = None
    threshold: Threshold = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    dimensions: Sequence[int] = ()
    # For a module or an ONNX file that is to take images. A size is one side, or height and width.
    image_size: int | Sequence[int] | None = None
    crop: int | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resample: Literal["bilinear", "bicubic"] | None = None
    # These are recorded by their content, and not as options.
    calibrate: Any = None
    reference: Any = None
    tokenizer: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self.threshold = read_threshold(self.threshold)
        Options(  # It refuses a wrong one now, and not after the model has been read.
            arithmetic=self.arithmetic,
            precision=self.precision,
            run_rows=self.run_rows,
            max_length=self.max_length,
            pooling=self.pooling,
        )
        for name in ("columns", "ignore", "expected", "classes", "dimensions"):
            given = getattr(self, name)
            setattr(self, name, [given] if isinstance(given, str | int) else list(given))
        if self.missing is not None:
            several = isinstance(self.missing, list | tuple | set)
            self.missing = [str(x) for x in (self.missing if several else [self.missing])] or [""]
        for name in ("calibrate", "reference"):
            if isinstance(getattr(self, name), str | os.PathLike):
                setattr(self, name, Path(getattr(self, name)))
        if self.calibrate is None and (self.ignore or self.expected):
            option = "--ignore" if self.ignore else "--expected"
            raise BatchproofError(f"{option} names a column of the file that --calibrate gives.")

    @property
    def cutoff(self) -> float | None:
        return cutoff_of(self.threshold)

    @property
    def decides(self) -> bool:
        """Whether the prediction is to be a class."""
        return bool(self.classes) or (self.positive, self.cutoff) != (None, None)

    def refuse(self, names: Sequence[str], reason: str) -> None:
        """Raise if one of these options was given."""
        for name in names:
            if getattr(self, name) not in (None, [], {}) and getattr(self, name) is not False:
                flag = {"shapes": "shape", "prompts": "prompt"}.get(name, name.replace("_", "-"))
                raise BatchproofError(f"--{flag} does not apply, since {reason}.")

    def head(self) -> dict[str, Any]:
        """The steps that were asked for after a text model's last layer."""
        return {key: x for key in ("pooling", "normalize") if (x := getattr(self, key))}

    def recorded(self) -> dict[str, Any]:
        by_content = ("calibrate", "reference", "tokenizer")
        return {name: value for name, value in vars(self).items() if name not in by_content}
