"""What every kind of source is turned into: an ONNX model, and what its own files say of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from batchproof.bundle.manifest import ImageRecipe, Label, Table, Text
from batchproof.bundle.stats import Input
from batchproof.tensors import Array

RawColumns = Mapping[str, Any]  # as users hold them: categories by value, texts as text
Progress = Callable[[str], object]  # is told of each stage as it starts


@dataclass(frozen=True)
class Library:
    """The model as the library that made it runs it."""

    name: str
    scores: Callable[[RawColumns], Array]
    rows: RawColumns | None = None  # made-up ones to compare on, beside any that the user gives
    takes_table: bool = False  # whether it is a model of tables, for which the judge makes up rows
    classes: Sequence[Label] = ()  # those of its scores, in order
    labels: Callable[[RawColumns], Array] | None = None  # the class that it predicts
    only_labels: bool = False  # whether its scores are no more than the predicted class's index


@dataclass(frozen=True, kw_only=True)
class Imported:
    file: Path | onnx.ModelProto
    inputs: Sequence[Input]  # what it was read from
    table: Table | None = None
    classes: Sequence[Label] = ()
    cutoff: tuple[int, float] | None = None  # a class, and the probability that predicts it
    # For each column, some values within its range in training, such as its thresholds.
    landmarks: Sequence[Sequence[float]] = ()
    forgets_missing: bool = False  # whether it may have had a marker for missing values
    answers_alone: bool = False  # as a trained model does, and not with each output by name
    options: Mapping[str, Any] = field(default_factory=dict)  # for the compiler
    tokenizer: bytes | None = None
    text: Text = field(default_factory=Text)
    image: ImageRecipe | None = None  # if its input is a file's pixels
    library: Library | None = None
    notes: Sequence[str] = ()


def plain_labels(classes: Any) -> tuple[Label, ...]:
    """A library's classes as whole numbers or, unless they all are, as text."""
    values = [getattr(x, "item", lambda x=x: x)() for x in classes]
    whole = all(type(x) in (int, float) and x == int(x) for x in values)
    return tuple(int(x) if whole else str(x) for x in values)
