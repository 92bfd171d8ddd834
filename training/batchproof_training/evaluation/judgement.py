"""A model's score on a labelled file, and its difference from another's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from batchproof.bundle.folder import Bundle
from batchproof.bundle.signature import signature_of
from batchproof.bundle.stats import Stats
from batchproof.compiler.origin import file_input
from batchproof.errors import BatchproofError
from batchproof.runtime.engine import Engine
from batchproof.schema.values import name_key
from batchproof.scorer import Scorer
from batchproof_training.evaluation.bootstrap import difference_intervals
from batchproof_training.evaluation.labelled import Labelled, run_over
from batchproof_training.evaluation.meaning import gives_classes, interpret
from batchproof_training.evaluation.outcomes import Outcomes, score
from batchproof_training.evaluation.verdict import judge

_FEWEST_ROWS = 30  # Resamples of fewer vary too little, and one row's do not vary at all.


@dataclass(frozen=True)
class Judgement:
    outcomes: Outcomes
    notices: list[str]
    fair: bool = True  # whether the file is another than the one that the model was trained on

    def stats(self) -> Stats:
        found = score("test", self.outcomes)
        return Stats(scores=(found,), verdict=judge(found, self.outcomes) if self.fair else None)


@dataclass(frozen=True)
class MetricDifference:
    """`low` and `high` bound ours minus theirs, with 95% confidence."""

    metric: str
    ours: float
    theirs: float
    low: float
    high: float
    rows: int

    @property
    def verdict(self) -> str:
        if self.rows < _FEWEST_ROWS:
            return "too few rows to tell"
        if self.low <= 0 <= self.high:
            return "no clear difference"
        if self.metric in ("rmse", "log_loss"):
            return "better" if self.high < 0 else "worse"
        return "worse" if self.high < 0 else "better"


def target_of(*bundles: Bundle) -> str:
    """The column that the trained ones among these models predict."""
    signatures = [signature_of(bundle.manifest) for bundle in bundles]
    targets = [signature.target for signature in signatures if signature.target is not None]
    if not targets:
        raise BatchproofError("An imported model does not name its target. Pass --target COLUMN.")
    if len(set(map(name_key, targets))) > 1:
        raise BatchproofError(
            f"One model predicts {targets[0]!r} and the other {targets[1]!r}. "
            "If those are the same thing, pass --target COLUMN."
        )
    return targets[0]


def evaluate(
    bundle: Bundle, data: Labelled, device: str, progress: Callable[[int], object]
) -> Judgement:
    manifest = bundle.manifest
    if manifest.table is None or not manifest.table.named:
        raise BatchproofError(
            f"{bundle.name} has no column names, so its inputs cannot be told from the target. "
            "Export it with --columns or --calibrate."
        )
    engine, signature = Engine(bundle, device=device), signature_of(manifest)
    scored = run_over(Scorer(engine), data, progress, classify=gives_classes(signature))
    outcomes, about_outputs = interpret(signature, scored)
    notices = [*scored.notices, *about_outputs, *engine.notes]
    fair = not _was_trained_on(bundle, data.path)
    if not fair:
        notices.append(
            f"Warning: {bundle.name} version {bundle.version} was trained on {data.path.name}, so "
            "its scores there are too good, and earn no verdict."
        )
    return Judgement(outcomes, notices, fair)


def _was_trained_on(bundle: Bundle, path: Path) -> bool:
    origin = bundle.stats().origin
    if origin is None or not (path.is_file() or path.is_dir()):  # A pipe cannot be read again.
        return False
    training = origin.earlier or origin
    hashes = [given.sha256 for given in training.inputs if given.role == "data"]
    return bool(hashes) and file_input("data", path).sha256 in hashes


def compare(ours: Judgement, theirs: Judgement) -> list[MetricDifference]:
    """Each metric that both have."""
    first, second = ours.outcomes, theirs.outcomes
    if bool(first.classes) != bool(second.classes):
        raise BatchproofError("One model predicts classes and the other a number. Compare alike.")
    if len(first.actual) != len(second.actual):
        raise BatchproofError("The two models find a target in different rows of the file.")
    second = _with_positive(second, first.positive_name)
    a, b = score("test", first).metrics(), score("test", second).metrics()
    # The PR-AUC of one class cannot be set against a mean over several.
    alike = (first.positive is None) == (second.positive is None)
    names = [name for name in a if name in b and (alike or name != "pr_auc")]
    bounds, rows = difference_intervals(first, second, names), int((first.weights > 0).sum())
    return [MetricDifference(name, a[name], b[name], *bounds[name], rows) for name in names]


def _with_positive(outcomes: Outcomes, positive: str | None) -> Outcomes:
    """The same, with PR-AUC about the class that another model's is about."""
    keys = [name.casefold() for name in outcomes.classes]
    if outcomes.positive is None or positive is None or positive.casefold() not in keys:
        return outcomes
    return replace(outcomes, positive=keys.index(positive.casefold()))
