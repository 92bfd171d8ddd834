"""Whether a classifier's predictions are better than one answer for every row."""

from batchproof.bundle.stats import Claim, Score
from batchproof_training.evaluation.figures import figure, percent
from batchproof_training.evaluation.outcomes import Outcomes, baseline_answer
from batchproof_training.evaluation.per_class import by_class

_CHANCE = "On these rows, any gain or loss may be chance."
_RETRAIN = "To mend the model, train it on rows like these, with the classes in the same shares."
_MIXED = "Judge the decisions on rows of every class."
_MORE_ROWS = "Judge the decisions on more rows before you act on them."


def judge_decisions(score: Score, outcomes: Outcomes) -> Claim:
    usual = int(baseline_answer(outcomes))
    accuracy = (
        f"It is right on {percent(score.value)} of all rows, against {percent(score.baseline)} "
        f"for always answering “{outcomes.classes[usual]}”."
    )
    if outcomes.one_class:
        return Claim("decisions", "unproven", f"{accuracy} They are all of one class.", _MIXED)
    if outcomes.positive is not None:
        return _of_two_classes(score, outcomes, accuracy)

    evidence, found = accuracy, by_class(outcomes, len(outcomes.classes))
    each = zip(outcomes.classes, found, strict=True)
    if ignored := [label for label, one in each if one.actual and not one.predicted]:
        among = f"{len(ignored)} of their classes, such as " if len(ignored) > 1 else ""
        evidence += f" For these rows it never predicts {among}“{ignored[0]}”."
    if score.same_answer:
        advice = "Act on each class's probability, or give the rare classes more --weight."
        return Claim("decisions", "fails", f"{evidence} {_one_answer(score.same_answer)}", advice)
    right = (outcomes.predicted == outcomes.actual).astype(float)
    gain = outcomes.clear_sign(right - (outcomes.actual == usual))
    if gain == 0:
        return Claim("decisions", "unproven", f"{evidence} {_CHANCE}", _MORE_ROWS)
    if gain < 0:
        return Claim("decisions", "fails", evidence, _RETRAIN)
    return Claim("decisions", "holds", evidence)


def _of_two_classes(score: Score, outcomes: Outcomes, accuracy: str) -> Claim:
    """A threshold t says that a miss costs 1 - t, and a false alarm t.

    At those costs, the decisions beat both constant answers exactly if the positive class's
    precision is over t, and the other's over 1 - t. At 0.5, that is to beat the baseline accuracy.
    """
    assert outcomes.positive is not None
    found, threshold = by_class(outcomes, 2), outcomes.threshold
    positive, negative = found[outcomes.positive], found[1 - outcomes.positive]
    name, other = outcomes.positive_name, outcomes.classes[1 - outcomes.positive]
    opening = f"At a threshold of {threshold:g}" if threshold else "With no threshold"
    too_often = f"It predicts “{name}” too often. A higher --threshold gives fewer false alarms."
    too_seldom = f"It predicts “{name}” too seldom. A lower --threshold finds more."
    if not threshold:
        too_seldom = (
            f"It predicts “{name}” too seldom. Set a --threshold for that class, such as 0.1 if a "
            "miss costs nine times as much as a false alarm."
        )
    if positive.precision is None:
        evidence = f"{opening}, it never predicts “{name}”. {accuracy}"
        return Claim("decisions", "fails", evidence, too_seldom)
    if negative.precision is None:
        evidence = f"{opening}, it always predicts “{name}”. {accuracy}"
        return Claim("decisions", "fails", evidence, too_often)

    least = threshold or 0.5
    bar = "To beat one answer for every row, both must be over 50%."
    if threshold:
        bar = (
            f"This threshold prices a miss at {figure((1 - least) / least)} false alarms. To beat "
            f"one answer for every row at that price, those must be over {100 * least:g}% and "
            f"{100 * (1 - least):g}%."
        )
    recall = percent(positive.recall.value if positive.recall else None)
    evidence = (
        f"{opening}, it finds {recall} of the “{name}” rows. It is right on "
        f"{percent(positive.precision.value)} of the {positive.predicted:,} that it calls "
        f"“{name}”, and on {percent(negative.precision.value)} of the {negative.predicted:,} that "
        f"it calls “{other}”. {bar} {accuracy}"
    )
    if positive.precision.high < least:
        return Claim("decisions", "fails", evidence, f"{too_often} {_RETRAIN}")
    if negative.precision.high < 1 - least:
        return Claim("decisions", "fails", evidence, f"{too_seldom} {_RETRAIN}")
    if score.same_answer and not threshold:
        advice = too_seldom if positive.predicted < negative.predicted else too_often
        return Claim("decisions", "fails", f"{evidence} {_one_answer(score.same_answer)}", advice)
    if positive.precision.low <= least or negative.precision.low <= 1 - least:
        return Claim("decisions", "unproven", f"{evidence} {_CHANCE}", _MORE_ROWS)
    return Claim("decisions", "holds", evidence)


def _one_answer(share: float) -> str:
    return f"It gives {percent(share)} of the rows the same answer."
