"""Which uses of a model some rows bear out, in the words of `train`, `evaluate` and the report."""

import math
from collections.abc import Sequence

import numpy as np

from batchproof.bundle.stats import Claim, Score, Verdict
from batchproof.errors import counted
from batchproof.tensors import Array
from batchproof_training.evaluation.calibration import judge_probabilities
from batchproof_training.evaluation.decisions import judge_decisions
from batchproof_training.evaluation.figures import figure, percent
from batchproof_training.evaluation.outcomes import STANDARD_ERRORS, Outcomes, baseline_answer

_MORE = "Judge the model on more rows, or train it on more rows or better columns."
_UNLIKE = (
    "Do not use it on such rows. Check that their columns and target mean what training's did."
)


def judge(score: Score, outcomes: Outcomes) -> Verdict:
    """`score` is that of these outcomes."""
    if not outcomes.classes:
        return _of_values(score, outcomes)
    claims = [judge_decisions(score, outcomes)]
    if outcomes.probabilities is not None:
        claims = [_ranking(score, outcomes), judge_probabilities(outcomes), *claims]
    return Verdict(_headline(claims), _basis(score, outcomes), tuple(claims))


def _headline(claims: Sequence[Claim]) -> str:
    """What fails comes first."""
    wordings = {
        "fails": "{} fail{}.",
        "unproven": "these rows do not show that {} hold{}.",
        "holds": "{} hold{}.",
    }
    sentences: list[str] = []
    for status, wording in wordings.items():
        if subjects := [claim.subject for claim in claims if claim.status == status]:
            whose = "its" if sentences else "the model's"
            ending = "s" if subjects == ["ranking"] else ""
            sentences.append(wording.format(f"{whose} {_joined(subjects)}", ending).capitalize())
    return " ".join(sentences)


def _joined(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def _basis(score: Score, outcomes: Outcomes) -> str:
    basis = f"Judged on {counted(score.rows, f'{score.part} row')}."
    if outcomes.weighted:
        basis += " All figures but counts follow the rows' weights."
    if outcomes.grouped:
        basis += " Copies of a row, or the rows of a group, count as one piece of evidence."
    return basis


def _of_values(score: Score, outcomes: Outcomes) -> Verdict:
    mean, actual = baseline_answer(outcomes), outcomes.actual
    evidence = (
        f"Its typical error (RMSE) is {figure(score.value)}, against {figure(score.baseline)} for "
        f"always answering with these rows' mean, {figure(mean)}. Its own answers average "
        f"{figure(outcomes.mean(outcomes.predicted))}."
    )
    gain = outcomes.clear_sign(np.square(actual - mean) - np.square(actual - outcomes.predicted))
    if gain > 0:
        less = percent(1 - score.value / score.baseline)
        headline = f"The model is better than guessing, with {less} less error."
        claim = Claim("predictions", "holds", evidence)
    elif gain < 0:
        headline = "The model is worse than always answering with the mean."
        claim = Claim("predictions", "fails", evidence, _UNLIKE)
    else:
        headline = "These rows do not show that the model is better than guessing."
        claim = Claim("predictions", "unproven", evidence, _MORE)
    return Verdict(headline, _basis(score, outcomes), (claim,))


def _ranking(score: Score, outcomes: Outcomes) -> Claim:
    if score.auc is None:
        lack = (
            "All rows are of one class." if outcomes.one_class else f"No row is “{score.positive}”."
        )
        return Claim("ranking", "unproven", lack, "Judge the ranking on rows of every class.")
    ranks = f"It ranks a row of “{score.positive}”"
    if score.positive is None:
        ranks = "On average over the classes, it ranks a row of the class"
    evidence = (
        f"{ranks} above a row of another class {percent(score.auc)} of the time (AUC), where "
        "guessing gives 50%."
    )
    chance = np.mean([_chance_auc_error(true, outcomes) for true, _ in outcomes.rankings()])
    if abs(score.auc - 0.5) <= STANDARD_ERRORS * chance:
        return Claim("ranking", "unproven", f"{evidence} The gap may be chance.", _MORE)
    if score.auc < 0.5:
        return Claim("ranking", "fails", evidence, _UNLIKE)
    return Claim("ranking", "holds", evidence)


def _chance_auc_error(true: Array, outcomes: Outcomes) -> float:
    """The standard error of a guesser's AUC (Mann-Whitney)."""
    m, n = outcomes.effective_rows(true), outcomes.effective_rows(~true)
    return math.sqrt((m + n + 1) / (12 * m * n))
