"""Whether probabilities come true as often as they say."""

import math
from statistics import NormalDist

import numpy as np

from batchproof.bundle.stats import Claim
from batchproof.tensors import Array
from batchproof_training.evaluation.figures import percent
from batchproof_training.evaluation.outcomes import Outcomes
from batchproof_training.evaluation.per_class import Band, calibration, forecasts, share_of

_WIDEST_MARGIN = 0.05
_FEWEST_ROWS, _FEWEST_OF_A_CLASS = 100, 20  # Fewer would let a large gap pass for chance.
_FALSE_ALARMS = 0.05  # the chance that any band or class of honest probabilities looks off

_WRONG_SHARES = (
    "Do not read them as real chances. Train again on rows like these. If the training rows were "
    "balanced, use a natural sample, or restore the classes' real shares with --weight."
)
_WRONG_SHAPE = "Do not read them as real chances. Train again, on more rows like these."
_TOO_FEW = "Judge the model on more rows before you read them as real chances."


def judge_probabilities(outcomes: Outcomes) -> Claim:
    """They fail by a gap beyond both chance and the margin: overall, in a class or in a band."""
    whole = _all_rows(*forecasts(outcomes), outcomes)
    seen, name = whole.observed, outcomes.positive_name
    subject, rate = f"“{name}”", "the real rate is"
    if name is None:
        subject, rate = "its predictions", "is right on"
    evidence = (
        f"It gives {subject} a probability of {percent(whole.stated)} on average, and {rate} "
        f"{percent(seen.value)} (95% interval {percent(seen.low)} to {percent(seen.high)})."
    )
    usual = 0.5 if name is None else seen.value
    wide = _gap_matters(whole, usual)
    if wide and not seen.low <= whole.stated <= seen.high:
        return Claim("probabilities", "fails", evidence, _WRONG_SHARES)

    classes, bands = _class_bands(outcomes), calibration(outcomes)
    # The critical value of the G-test, with Bonferroni's correction for the number of tests.
    limit = NormalDist().inv_cdf(_FALSE_ALARMS / 2 / (len(classes) + len(bands))) ** 2
    for label, band in classes.items():
        if _gap_matters(band, band.observed.value) and _g_statistic(band) > limit:
            evidence += (
                f" But it gives “{label}” {percent(band.stated)} on average, and the real rate is "
                f"{percent(band.observed.value)}."
            )
            return Claim("probabilities", "fails", evidence, _WRONG_SHARES)
    if off := [band for band in bands if _gap_matters(band, usual) and _g_statistic(band) > limit]:
        worst = max(off, key=_g_statistic)
        evidence += (
            f" But in a range of {worst.observed.rows:,} rows where it gives "
            f"{percent(worst.stated)}, the real rate is {percent(worst.observed.value)}."
        )
        return Claim("probabilities", "fails", evidence, _WRONG_SHAPE)

    if wide:
        return Claim("probabilities", "unproven", f"{evidence} The gap may be chance.", _TOO_FEW)
    if lack := _why_too_few(outcomes):
        return Claim("probabilities", "unproven", f"{evidence} {lack}", _TOO_FEW)
    return Claim("probabilities", "holds", f"{evidence} No range of probabilities is clearly off.")


def _all_rows(stated: Array, came_true: Array, outcomes: Outcomes) -> Band:
    observed = share_of(came_true, np.ones(len(stated), bool), outcomes)
    assert observed
    return Band(outcomes.mean(stated), observed)


def _class_bands(outcomes: Outcomes) -> dict[str, Band]:
    """Each class's mean probability and its share. Of two classes, the forecasts say it all."""
    assert outcomes.probabilities is not None
    if outcomes.positive is not None:
        return {}
    return {
        label: _all_rows(outcomes.probabilities[:, index], outcomes.actual == index, outcomes)
        for index, label in enumerate(outcomes.classes)
    }


def _gap_matters(band: Band, usual: float) -> bool:
    """Near 0 or 1 a smaller gap matters, if the `usual` rate is near there too."""
    scale = max(min(band.stated, 1 - band.stated), min(usual, 1 - usual))
    return abs(band.observed.value - band.stated) > min(_WIDEST_MARGIN, scale / 4)


def _g_statistic(band: Band) -> float:
    """By chance it is chi-squared with one degree. It suits few events better than a z-test."""
    stated, seen = min(max(band.stated, 1e-12), 1 - 1e-12), band.observed.value
    pairs = (seen, stated), (1 - seen, 1 - stated)
    return 2 * band.observed.effective_rows * sum(p * math.log(p / q) for p, q in pairs if p > 0)


def _why_too_few(outcomes: Outcomes) -> str | None:
    """Why the rows are too few to show that probabilities hold, if they are."""
    if round(outcomes.effective_rows(outcomes.weights > 0)) < _FEWEST_ROWS:
        return f"It takes {_FEWEST_ROWS} independent rows to tell."
    if outcomes.positive is not None:
        for index, label in enumerate(outcomes.classes):
            if round(outcomes.effective_rows(outcomes.actual == index)) < _FEWEST_OF_A_CLASS:
                return f"It takes {_FEWEST_OF_A_CLASS} independent rows of “{label}” to tell."
    return None
