"""The options of `train`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from batchproof.bundle.decision import Threshold, read_threshold
from batchproof.bundle.manifest import Arithmetic, Label
from batchproof.errors import BatchproofError
from batchproof.options.flags import option, positive_int, sizes, utf8_text

Task = Literal["classification", "regression"]
Norm = Literal["batch", "layer", "none"]
Freeze = Literal["running", "population"]

_COLUMN: dict[str, Any] = {"type": utf8_text, "metavar": "COLUMN"}


@dataclass(kw_only=True)
class TrainingOptions:
    """A bundle records these, in this order."""

    target: str | int = option(
        -1, "a name, or a position: -1 is the last", required=True, **_COLUMN
    )
    task: Task | None = option(None, "default: from the target's values", choices=get_args(Task))
    ignore: Sequence[str | int] = option((), "leave a column out", action="append", **_COLUMN)
    weight: str | None = option(None, "how much each row counts", **_COLUMN)
    group: str | int | None = option(None, "validate on whole groups, such as customers", **_COLUMN)
    seed: int = option(0, "default: 0", type=int, metavar="N")
    category: Sequence[str | int] = option(
        (), "read a column as categories", action="append", **_COLUMN
    )
    number: Sequence[str | int] = option((), "read a column as numbers", action="append", **_COLUMN)
    missing: Sequence[str] | None = option(
        None,
        "what marks a missing value, instead of NA and the like",
        action="append",
        type=utf8_text,
        metavar="TEXT",
    )
    encoding: str | None = option(
        None, "of a text file, such as cp1252; default: UTF-8", metavar="NAME"
    )
    hidden: Sequence[int] | None = option(
        None, "default: 256,256; for two classes, five of 64,64", type=sizes, metavar="N,N"
    )
    norm: Norm = option("batch", "default: batch", choices=get_args(Norm))
    freeze: Freeze = option(
        "running",
        "batch norm's statistics: the running averages (default), or a pass after training",
        choices=get_args(Freeze),
    )
    epochs: int | None = option(
        None, "the most passes over the rows", type=positive_int, metavar="N"
    )
    positive: Label | None = option(
        None, "of two classes, the one to find", type=utf8_text, metavar="CLASS"
    )
    threshold: Threshold = option(
        None,
        "predict the positive class, by default the rarer, from this probability on; "
        "none drops the cutoff of the version in service",
        metavar="P",
    )
    arithmetic: Arithmetic = option("exact", "default: exact", choices=get_args(Arithmetic))

    def __post_init__(self) -> None:
        self.threshold = read_threshold(self.threshold)
        for field in fields(self):
            value, parsing = getattr(self, field.name), field.metadata["parsing"]
            if value is None and field.default is None:
                continue
            if parsing.get("action") == "append":
                setattr(self, field.name, [value] if isinstance(value, str) else list(value))
            if "choices" in parsing and value not in parsing["choices"]:
                choices = " or ".join(parsing["choices"])
                raise BatchproofError(f"The {field.name} is {choices}, not {value!r}.")
        if self.hidden is not None and min(self.hidden, default=0) < 1:
            raise BatchproofError("There is at least one hidden layer, of at least one unit.")
        if self.seed < 0 or (self.epochs is not None and self.epochs < 1):
            raise BatchproofError("The seed is at least 0, and the number of epochs at least 1.")
