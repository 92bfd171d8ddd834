"""The options of `export`."""

import argparse
import csv
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

from batchproof.bundle.decision import Threshold, cutoff_of, read_threshold
from batchproof.bundle.manifest import Arithmetic, Label, Precision
from batchproof.errors import BatchproofError
from batchproof.options.flags import SHAPE, ByName, flag_of, option, positive_int, sizes

Pooling = Literal["mean", "cls", "last"]
Resample = Literal["bilinear", "bicubic"]


def _prompt(text: str) -> tuple[str, str]:
    name, equals, prompt = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=TEXT, not {text!r}")
    return name, prompt


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers and commas, not {text!r}") from None


def _names(text: str) -> list[str]:
    """The names as a header has them, so that one can be pasted."""
    lines = csv.reader(text.lstrip("\N{BYTE ORDER MARK}").splitlines(), skipinitialspace=True)
    return [name.strip() for line in lines for name in line] or [""]


@dataclass(kw_only=True)
class ExportOptions:
    """None leaves the choice to the model's files, or to export."""

    arithmetic: Arithmetic | None = option(
        None, "default: exact where it is possible", choices=get_args(Arithmetic)
    )
    precision: Precision = option(
        "full",
        "of an exact model's large products: fewer bits are quicker (default: full)",
        choices=get_args(Precision),
    )
    shapes: Mapping[str, tuple[int, ...]] = option({}, flag="--shape", **SHAPE)
    run_rows: int | None = option(
        None, "rows in a run; float32 pads every run to it", type=positive_int, metavar="N"
    )
    max_length: int | None = option(
        None,
        "leave one axis of the inputs open, up to N (default with --tokenizer: 512)",
        type=positive_int,
        metavar="N",
    )
    pooling: Pooling | None = option(
        None, "make one embedding of a row's tokens", choices=get_args(Pooling)
    )
    normalize: bool = option(False, "scale the embedding to a length of 1", action="store_true")
    columns: Sequence[str] = option(
        (),
        "a name for each input value, in the model's order (default: the header of DATA)",
        type=_names,
        metavar="a,b,c",
    )
    ignore: Sequence[str] = option(
        (),
        "a column of DATA that the model does not take, such as the target",
        action="append",
        metavar="COLUMN",
    )
    expected: Sequence[str] = option(
        (),
        "a column of DATA with the original's answers: its value, or the probability of "
        "--positive or else of the last class",
        action="append",
        metavar="COLUMN",
    )
    missing: Sequence[str] | None = option(
        None,
        'what marks a missing value, instead of NA and the like; "" says that nothing does',
        action="append",
        metavar="TEXT",
    )
    classes: Sequence[Label] = option(
        (), "new names in the model's order, or its own in any", type=_names, metavar="a,b"
    )
    positive: Label | None = option(
        None, "the class that is decided on, such as a default", metavar="CLASS"
    )
    threshold: Threshold = option(
        None,
        "predict --positive from this probability on; none drops the present version's cutoff",
        metavar="P",
    )
    prompts: Mapping[str, str] = option(
        {},
        "what a request's prompt_name puts before each text",
        flag="--prompt",
        type=_prompt,
        action=ByName,
        metavar="NAME=TEXT",
    )
    dimensions: Sequence[int] = option(
        (),
        "the shorter sizes that the embeddings were trained for",
        type=sizes,
        action="extend",
        metavar="N,N",
    )

    image_size: int | Sequence[int] | None = option(
        None,
        "let an ONNX file take images: resize their shorter side to N, or stretch them to H,W",
        type=sizes,
        metavar="N",
    )
    crop: int | Sequence[int] | None = option(
        None, "then keep the middle N by N pixels, or H,W", type=sizes, metavar="N"
    )
    mean: float | Sequence[float] | None = option(
        None, "to subtract from pixels between 0 and 1", type=_numbers, metavar="R,G,B"
    )
    std: float | Sequence[float] | None = option(
        None, "to divide them by", type=_numbers, metavar="R,G,B"
    )
    resample: Resample | None = option(
        None, "how to resize (default: bilinear)", choices=get_args(Resample)
    )

    # These are recorded by their content, and not as options.
    calibrate: Any = option(
        None, "real rows, as a table, .npy, .npz or .txt", type=Path, metavar="DATA"
    )
    reference: Any = option(
        None,
        "the rows that reasons compare with, such as approved applicants; up to 100 are "
        "kept in the model (default: one typical row of --calibrate)",
        type=Path,
        metavar="DATA",
    )
    tokenizer: str | os.PathLike[str] | None = option(
        None, "let the model take texts", type=Path, metavar="tokenizer.json"
    )

    def __post_init__(self) -> None:
        self.threshold = read_threshold(self.threshold)
        self._check_values()
        for name in ("columns", "ignore", "expected", "classes", "dimensions"):
            given = getattr(self, name)
            setattr(self, name, [given] if isinstance(given, str | int) else list(given))
        if self.missing is not None:
            markers = (
                self.missing if isinstance(self.missing, list | tuple | set) else [self.missing]
            )
            self.missing = [str(marker) for marker in markers] or [""]
        for name in ("calibrate", "reference"):
            if isinstance(getattr(self, name), str | os.PathLike):
                setattr(self, name, Path(getattr(self, name)))
        if self.calibrate is None and (self.ignore or self.expected):
            flag = "--ignore" if self.ignore else "--expected"
            raise BatchproofError(f"{flag} names a column of the file that --calibrate gives.")

    def _check_values(self) -> None:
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

    @property
    def cutoff(self) -> float | None:
        return cutoff_of(self.threshold)

    @property
    def decides(self) -> bool:
        """Whether the prediction is to be a class."""
        return bool(self.classes) or (self.positive, self.cutoff) != (None, None)

    def refuse(self, names: Sequence[str], reason: str) -> None:
        """Raise if one of these options was given."""
        flags = {field.name: flag_of(field) for field in fields(self)}
        for name in names:
            value = getattr(self, name)
            if value is not False and value not in (None, [], {}):
                raise BatchproofError(f"{flags[name]} does not apply, since {reason}.")

    def head(self) -> dict[str, Any]:
        """The steps that were asked for after a text model's last layer."""
        steps = {"pooling": self.pooling, "normalize": self.normalize}
        return {name: value for name, value in steps.items() if value}

    def recorded(self) -> dict[str, Any]:
        by_content = ("calibrate", "reference", "tokenizer")
        return {name: value for name, value in vars(self).items() if name not in by_content}
