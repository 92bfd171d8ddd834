"""Findings in words: what a column was, and what it is now."""

import math

from batchproof.errors import counted
from batchproof_service.models.drift.changes import Change
from batchproof_service.models.drift.profiles import OTHER, Categories, Numbers
from batchproof_service.models.drift.sums import FARTHEST

# A smaller change in a share of the rows is not worth a clause.
_WORTH_SAYING = 0.02

NO_SCORES = (
    "This version has no record of its usual scores to compare with. To make one, train it again, "
    "or export it with --calibrate and 50 rows or more."
)


def of_number(then: Numbers, now: Numbers, far: int, values: int) -> str:
    """Of the `values` present, `far` were out of range, or differed from a constant."""
    if then.mean is None:
        was = "It was always missing"
    elif then.std:
        was = f"The mean was {_mean(then.mean, then.std)}"
    else:
        was = f"It was always {_figure(then.mean, 0)}"

    if now.missing == 1:
        return f"{was}, and {'still is' if then.mean is None else 'now every row is missing it'}."
    if now.mean is None:
        said = f"{was}, and some values are now too large to average."
    elif then.std:
        said = f"{was} and is now {_mean(now.mean, now.std)}."
    elif then.mean is None:
        said = f"{was}, and the mean is now {_mean(now.mean, now.std)}."
    elif far:
        said = f"{was}. Now {_percent(far / values)} of values differ, and the mean is "
        said += f"{_mean(now.mean, now.std)}."
    else:
        said = f"{was}, and still is."
    if far and then.std:
        said += f" {counted(far, 'value')} lay far outside the range that it had."
    return said + _missing(then.missing, now.missing)


def of_category(then: Categories, now: Categories) -> str:
    """The category that gained most, and the one that lost most."""
    gains = {
        name: now.shares.get(name, 0) - then.shares.get(name, 0)
        for name in then.shares | now.shares
    }
    ends = dict.fromkeys(pick(gains, key=gains.__getitem__) for pick in (max, min))
    names = [name for name in ends if abs(gains[name]) >= _WORTH_SAYING] or [*ends][:1]
    clauses = [
        ("Rare or unseen values were" if name == OTHER else f'"{name}" was')
        + f" {_percent(then.shares.get(name, 0))} of rows and {'are' if name == OTHER else 'is'}"
        + f" now {_percent(now.shares.get(name, 0))}."
        for name in names
    ]
    return " ".join(clauses) + _missing(then.missing, now.missing)


def of_norm(shift: float, ratio: float, *, capped: bool, drifted: bool) -> str:
    layer = "The values that reach this layer inside the model"
    if capped:
        said = f"{layer} include some over {FARTHEST:.0f} standard deviations from training's mean."
    else:
        said = f"{layer} are centred {shift:.2f} standard deviations from training's mean, "
        said += f"with {ratio:.2f} times its spread."
    meaning = (
        " The layer still scales them by training's statistics, so answers may be less accurate."
        " Look for a change in the inputs, or in how they go together."
    )
    return said + meaning if drifted else said


def too_few(count: int, fewest: int, noun: str) -> str:
    return f" That is from {counted(count, noun)}, and a verdict needs {fewest}."


def small_reference(count: int, fewest: int) -> str:
    return f" The reference has {counted(count, 'value')}, and a verdict needs {fewest}."


def unresolved(change: Change, count: int, reference: float, noun: str) -> str:
    """How large a change would have been seen. It is rounded up, so it is never the margin."""
    if change.figure == "mean":
        size = f"{math.ceil(100 * change.detectable) / 100:g} standard deviations"
        margin = f"{change.margin:g}"
    else:
        size = f"{math.ceil(1000 * change.detectable) / 10:g}%"
        margin = f"{100 * change.margin:.2g}%"
    what = {
        "mean": f"a shift of the mean by over {size}",
        "spread": f"a change of over {size} in the spread",
        "share": f"a change of share by over {size} of the rows",
        "missing rate": f"a change of the missing rate by over {size} of the rows",
        "far values": f"new kinds of value in over {size} of the rows",
    }[change.figure]
    basis = counted(count, noun)
    if math.isfinite(reference):
        basis += f" against a reference of {reference:,.0f}"
    return f" With {basis}, only {what} would have been seen. The margin is {margin}."


def _missing(then: float, now: float) -> str:
    if abs(now - then) < _WORTH_SAYING:
        return ""
    return f" It was missing in {_percent(then)} of rows, and now in {_percent(now)}."


def _mean(mean: float, std: float | None) -> str:
    spread = _figure(std, std) if std else "0"
    return f"{_figure(mean, std or 0)} (standard deviation {spread})"


def _figure(value: float, spread: float) -> str:
    """To the third digit of the spread, so that a year keeps its units. With none, to six."""
    if not value or not 1e-6 <= abs(value) < 1e15:
        return f"{value:.3g}"
    digits, scale = (3, spread) if spread else (6, abs(value))
    decimals = max(0, digits - 1 - math.floor(math.log10(scale)))
    text = f"{value:z{',' * (abs(value) >= 10_000)}.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def _percent(share: float) -> str:
    """Some rows are never rounded to none, nor to all."""
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"
