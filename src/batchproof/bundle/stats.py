"""The contents of a bundle's `stats.json`: what training saw, and what made the model."""

import math
from typing import Any, Literal

import msgspec
import numpy as np

from batchproof.tensors import Array

# The ONNX metadata key under which a trained graph carries the `Stats` that its nodes do not hold.
STATS_KEY = "batchproof.stats"


class ColumnStats(msgspec.Struct, frozen=True, omit_defaults=True):
    """One column. A category has `shares`; a number has the other figures."""

    name: str
    missing: float
    mean: float = 0.0
    std: float = 0.0
    low: float = 0.0
    high: float = 0.0
    # The fourth moment over the squared variance: how much a sample's spread varies by chance.
    kurtosis: float = 0.0
    shares: tuple[float, ...] = ()
    # The mean distance from the mean, a spread that a few far values do not rule. 0 if not known.
    mean_deviation: float = 0.0
    rows: int | None = None  # behind these figures, if fewer than behind the other columns'


class NormStats(msgspec.Struct, frozen=True):
    """One frozen batch norm. `count` is the rows behind the statistics, where that is known."""

    name: str
    mean: list[float]
    variance: list[float]
    gamma: list[float]
    beta: list[float]
    eps: float
    count: int | None
    folded: bool
    outcome: str
    error: float
    # The spread of its input on real rows, over the spread that its statistics have. Dropout and
    # running averages leave the two apart. None if there were too few rows to measure it.
    usual_spread: float | None = None

    def spread_of(self, variances: Array) -> float:
        """The RMS over its channels, given the variance of each once it is normalised."""
        frozen = np.divide(self.variance, np.add(self.variance, self.eps)).mean()
        return math.sqrt(variances.mean() / frozen) if frozen else 1.0

    def normalised(self, value: Array) -> Array:
        """[places, channels], from a tensor that enters the norm."""
        channels = np.moveaxis(value, 1, -1).reshape(-1, len(self.mean))
        return np.asarray((channels - self.mean) / np.sqrt(np.add(self.variance, self.eps)))


class Score(msgspec.Struct, frozen=True):
    """The model's score on some rows, beside that of always giving the same answer."""

    part: str
    metric: str
    value: float
    baseline: float
    rows: int
    # For classes. The two areas are those of the `positive` one of two, or the mean over more of
    # each against the rest. Rows that are all of one class have neither.
    auc: float | None = None
    pr_auc: float | None = None
    log_loss: float | None = None
    # The share of rows predicted as one class, if that is nearly all and far more than is right.
    same_answer: float | None = None
    positive: str | None = None

    def metrics(self) -> dict[str, float]:
        """Each figure that there is, by name, starting with `metric`."""
        others = {"auc": self.auc, "pr_auc": self.pr_auc, "log_loss": self.log_loss}
        return {self.metric: self.value} | {k: v for k, v in others.items() if v is not None}


class Claim(msgspec.Struct, frozen=True):
    """Whether one use of a model is borne out: its ranking, probabilities, decisions or values."""

    subject: str
    status: Literal["holds", "fails", "unproven"]
    evidence: str
    advice: str = ""  # what to do, unless it holds


class Verdict(msgspec.Struct, frozen=True):
    """A judgement of a model, in the words that the commands and the report all show."""

    headline: str
    basis: str  # which rows it rests on
    claims: tuple[Claim, ...]

    @property
    def good(self) -> bool:
        return all(claim.status == "holds" for claim in self.claims)


class Parity(msgspec.Struct, frozen=True):
    """How far the model's answers lie from those of something that shares no code with it."""

    against: str
    rows: int
    # A row's RMS difference, relative to the output's RMS.
    mean: float
    worst: float
    labels_changed: int
    # Against the original model only: the largest difference in any value, as it is.
    largest: float | None = None
    # Of embeddings: the share of each row's ten nearest rows that are still among them.
    neighbours_kept: float | None = None
    has_labels: bool = False  # whether it is worth saying that none changed


class Input(msgspec.Struct, frozen=True):
    """A file that a model was made from, or a table in memory, which has no name."""

    role: str  # data, test, source, weights, calibration or tokenizer
    name: str | None  # without its folder
    sha256: str  # of a file's bytes, or of a table's names and cells
    rows: int | None = None
    revision: str | None = None  # of a model from a hub


class Origin(msgspec.Struct, frozen=True):
    """All that is needed to make the same model again."""

    command: str
    inputs: tuple[Input, ...]
    options: dict[str, Any]  # by their names in Python; None left the choice to the command
    libraries: dict[str, str]
    earlier: "Origin | None" = None  # the training that wrote an exported source.onnx


class Stats(msgspec.Struct, frozen=True):
    rows: int | None = None
    columns: tuple[ColumnStats, ...] = ()
    # The model's own answers to `output_rows` validation or calibration rows, as columns.
    outputs: tuple[ColumnStats, ...] = ()
    output_rows: int | None = None
    norms: tuple[NormStats, ...] = ()
    scores: tuple[Score, ...] = ()
    verdict: Verdict | None = None
    # Why the model is not exact, if that was not asked for, and what the user can do: in lines.
    fallback: tuple[str, ...] = ()
    # The operators that ran in float32 in the reference that the error was measured against.
    float32_reference: tuple[str, ...] = ()
    parity: tuple[Parity, ...] = ()
    # None in a bundle that was written before this was recorded.
    origin: Origin | None = None
