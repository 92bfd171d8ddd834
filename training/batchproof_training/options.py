"""What `train` was asked for, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from batchproof.bundle.decision import Threshold, read_threshold
from batchproof.bundle.manifest import Arithmetic, Label
from batchproof.errors import BatchproofError
from batchproof_training.data.target import Task
from batchproof_training.fit.network import Norm
from batchproof_training.fit.recipe import Freeze


@dataclass(kw_only=True)
class TrainingOptions:
    """A bundle records these, in this order."""

    target: str | int
    task: Task | None
    ignore: Sequence[str | int]
    weight: str | None
    group: str | int | None
    seed: int
    category: Sequence[str | int]
    number: Sequence[str | int]
    missing: Sequence[str] | None
    encoding: str | None
    hidden: Sequence[int] | None
    norm: Norm
    freeze: Freeze
    epochs: int | None
    positive: Label | None
    threshold: Threshold
    arithmetic: Arithmetic

    def __post_init__(self) -> None:
        self.threshold = read_threshold(self.threshold)
        for name in ("ignore", "category", "number", "missing"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, [given] if isinstance(given, str) else list(given))
        for name, value, kind in [
            ("task", self.task or "regression", Task),
            ("norm", self.norm, Norm),
            ("arithmetic", self.arithmetic, Arithmetic),
            ("freeze", self.freeze, Freeze),
        ]:
            if value not in get_args(kind):
                raise BatchproofError(
                    f"The {name} is {' or '.join(get_args(kind))}, not {value!r}."
                )
        if self.hidden is not None and min(self.hidden, default=0) < 1:
            raise BatchproofError("There is at least one hidden layer, of at least one unit.")
        if self.seed < 0 or (self.epochs is not None and self.epochs < 1):
            raise BatchproofError("The seed is at least 0, and the number of epochs at least 1.")
