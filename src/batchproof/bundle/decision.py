"""A new version that goes live at once must not lose what decides in the one that it replaces."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final, Literal

from batchproof.bundle.folder import replaced_at_once
from batchproof.bundle.manifest import Label, Manifest, Table
from batchproof.bundle.signature import Signature, signature_of, trained_signature
from batchproof.errors import BatchproofError, brief

# The option `threshold`: a probability, no cutoff on purpose, or nothing said.
Threshold = float | Literal["none"] | None
NO_CUTOFF: Final = "none"


def read_threshold(given: float | str | None) -> Threshold:
    """The option as Python or the command line gives it."""
    if given is None:
        return None
    if str(given).lower() == NO_CUTOFF:
        return NO_CUTOFF
    try:
        return float(given)
    except (TypeError, ValueError):
        raise BatchproofError(
            f"A threshold is a probability, such as 0.2, or none. This is {brief(given)}."
        ) from None


def cutoff_of(threshold: Threshold) -> float | None:
    return None if isinstance(threshold, str) else threshold


@dataclass(frozen=True)
class Decision:
    """How a model turns scores into a prediction."""

    classes: Sequence[Label] = ()
    positive: Label | None = None  # if the user named it
    cutoff: float | None = None
    cutoff_class: Label | None = None  # whose probability the cutoff is for

    @classmethod
    def of(cls, manifest: Manifest) -> "Decision":
        return cls._of(signature_of(manifest))

    @classmethod
    def of_trained(cls, table: Table) -> "Decision":
        return cls._of(trained_signature(table))

    @classmethod
    def _of(cls, signature: Signature) -> "Decision":
        positive = None if signature.positive is None else signature.classes[signature.positive]
        return cls(
            signature.classes,
            positive=positive if signature.positive_named else None,
            cutoff=signature.threshold,
            cutoff_class=positive if signature.threshold else None,
        )


def check_successor(
    model: Path, new: Decision, *, drops_cutoff: bool, renames_classes: bool = False
) -> None:
    """Raise if `new` would go live in `model` without something that the version in service has.

    `drops_cutoff` and `renames_classes` say that the user asked for those changes.
    """
    present = replaced_at_once(model)
    if present is None:
        return
    old = Decision.of(present.manifest)
    if drops_cutoff:
        old = replace(old, cutoff=None)
    if renames_classes:
        old = replace(old, classes=())
    if lost := losses(old, new):
        hint = ", or --threshold none to drop the cutoff" if _loses_cutoff(old, new) else ""
        raise BatchproofError(
            f"The new version would replace version {present.version} of {model} at once, and it "
            f"lacks {' and '.join(lost)}. Give it the same{hint}. Or first run `batchproof promote "
            f"{shlex.quote(str(model))} {present.version}`, so that new versions wait until you "
            "promote them."
        )


def losses(old: Decision, new: Decision) -> list[str]:
    """What `old` decides with and `new` lacks, in words."""
    lost = []
    if _loses_class_names(old, new):
        lost.append(f"the class names {brief([*old.classes], 200)}")
    if (positive := _lost_positive(old, new)) is not None:
        lost.append(f"the positive class (--positive {shlex.quote(str(positive))})")
    if _loses_cutoff(old, new):
        lost.append(f"the cutoff (--threshold {old.cutoff})")
    return lost


def _loses_cutoff(old: Decision, new: Decision) -> bool:
    return old.cutoff is not None and new.cutoff is None


def _loses_class_names(old: Decision, new: Decision) -> bool:
    """Numbering from 0 is no naming. New data may add or lose one class of several."""
    names = set(map(str, old.classes))
    if names == set(map(str, range(len(names)))):
        return False
    return len(names & set(map(str, new.classes))) < 2


def _lost_positive(old: Decision, new: Decision) -> Label | None:
    """Unless told, `train` puts its cutoff on the rarer class, which new data can change."""
    if new.positive is not None:
        return None
    positive = old.positive
    if positive is None and new.cutoff is not None:
        positive = old.cutoff_class
    return None if str(positive) == str(new.cutoff_class) else positive
