"""Each figure and claim of a verdict, against scikit-learn on the same rows."""

import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from scipy.stats import binomtest, mannwhitneyu
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

from batchproof import load
from batchproof_training import train
from batchproof_training.evaluation.outcomes import Outcomes, score
from batchproof_training.evaluation.verdict import judge

CLASSES = ("default", "repaid")
SHARES = [0.02, 0.1, 0.3, 0.5, 0.8]


def verdict_on(outcomes):
    return judge(score("test", outcomes), outcomes)


def of_risks(risk, bad, weights=None, threshold=None):
    weights = np.ones(len(bad)) if weights is None else weights
    cutoff = threshold and (0, threshold)
    return Outcomes.of(np.stack([risk, 1 - risk], 1), ~bad, weights, CLASSES, 0, cutoff)


def statuses(verdict):
    return {claim.subject: claim.status for claim in verdict.claims}


def loans(rng, rows, share, signal=1.5):
    """Which loans default, and a measure of debt that is `signal` spreads higher for those."""
    bad = np.arange(rows) < max(1, rng.binomial(rows, share))
    return rng.normal(size=rows) + signal * bad, bad


def honest_risk(debt, share, signal=1.5):
    return expit(logit(share) + signal * debt - signal**2 / 2)


def said(pattern, text):
    """The numbers in the places of `#`, a percentage as a share."""
    found = re.search(pattern.replace("#", r"[<>]?([\d,.]*\d%?)"), text)
    assert found, text
    numbers = [x.replace(",", "") for x in found.groups()]
    return [float(x[:-1]) / 100 if x.endswith("%") else float(x) for x in numbers]


def rounded(*values):
    return pytest.approx(list(values), abs=1e-3)


def check_ranking(claim, risk, bad, w):
    auc = metrics.roc_auc_score(bad, risk, sample_weight=w)
    assert said("of “default” above .* # of the time", claim.evidence) == rounded(auc)
    assert claim.status in ("unproven", "holds" if auc > 0.5 else "fails")
    if not np.ptp(w):
        chance = mannwhitneyu(risk[bad], risk[~bad], method="asymptotic").pvalue
        assert chance > 0.04 if claim.status == "unproven" else chance < 0.06


def check_probabilities(claim, risk, bad, w):
    mean, rate = np.average(risk, weights=w), np.average(bad, weights=w)
    figures = said("“default” a probability of # .*? is # .95% interval # to #", claim.evidence)
    assert figures[:2] == rounded(mean, rate)
    if not np.ptp(w):
        assert figures[2:] == rounded(*binomtest(bad.sum(), len(bad)).proportion_ci(0.95, "wilson"))
    if claim.status == "holds":
        assert abs(mean - rate) <= 0.05
        assert 0.75 <= mean / rate <= 1 / 0.75
        assert min(bad.sum(), (~bad).sum()) >= 20
    elif "in a range" in claim.evidence:
        rows, stated, seen = said("range of # rows where it gives #, .* is #", claim.evidence)
        runs = np.lib.stride_tricks.sliding_window_view(np.argsort(risk), int(rows))
        means = [(x * w)[runs].sum(1) / w[runs].sum(1) for x in (risk, bad)]
        assert ((abs(means[0] - stated) < 1e-3) & (abs(means[1] - seen) < 1e-3)).any()
    elif claim.status == "fails":
        assert not figures[2] + 1e-3 < mean < figures[3] - 1e-3


def check_decisions(claim, flagged, bad, w, threshold):
    guess = DummyClassifier().fit(bad, bad, sample_weight=w).predict(bad)
    accuracies = [metrics.accuracy_score(bad, x, sample_weight=w) for x in (flagged, guess)]
    always = f"always answering “{CLASSES[not guess[0]]}”"
    assert said(f"on # of all rows, against # for {always}", claim.evidence) == rounded(*accuracies)
    assert ("never predicts" in claim.evidence) == (not flagged.any())
    assert ("always predicts" in claim.evidence) == flagged.all()
    (right, alarms), (misses, found) = metrics.confusion_matrix(bad, flagged, sample_weight=w)
    if flagged.any() and not flagged.all():
        recall = metrics.recall_score(bad, flagged, sample_weight=w)
        of_repaid, of_default = metrics.precision_score(bad, flagged, sample_weight=w, average=None)
        assert said("finds # .*? on # of the # .*? on # of the # ", claim.evidence) == rounded(
            recall, of_default, flagged.sum(), of_repaid, (~flagged).sum()
        )
    t = threshold or 0.5
    cost, of_one_answer = (
        (1 - t) * misses + t * alarms,
        [(1 - t) * (misses + found), t * (right + alarms)],
    )
    if claim.status == "holds":
        assert cost < min(of_one_answer)
    elif "the same answer" in claim.evidence:
        share = np.average(flagged, weights=w)
        assert said("gives # of the rows", claim.evidence) == rounded(max(share, 1 - share))
    elif claim.status == "fails":
        assert cost >= min(of_one_answer) - 1e-9


def check(verdict, risk, flagged, bad, w, threshold):
    ranking, probabilities, decisions = verdict.claims
    check_ranking(ranking, risk, bad, w)
    check_probabilities(probabilities, risk, bad, w)
    check_decisions(decisions, flagged, bad, w, threshold)
    assert said("Judged on # test rows", verdict.basis) == [len(bad)]
    words = {"holds": "^(The|Its) .* hold", "fails": "^The .* fail", "unproven": "^These .* not"}
    for claim in verdict.claims:
        (sentence,) = (x for x in verdict.headline.split(". ") if claim.subject in x)
        assert re.search(words[claim.status], sentence)
        assert bool(claim.advice) == (claim.status != "holds")


def drawn(rng):
    """The classes' balance in training and in the test, weights or none, and a threshold."""
    trained_share = rng.choice(SHARES)
    share = rng.choice(SHARES) if rng.random() < 0.4 else trained_share
    return trained_share, share, rng.random() < 0.4, rng.choice([None, None, 0.05, 0.2, 0.7])


def test_each_figure_and_claim_is_true_of_seeded_risks():
    seen = set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        trained_share, share, weighted, threshold = drawn(rng)
        debt, bad = loans(rng, rng.choice([60, 400, 1500]), share, rng.choice([-1, 0, 1.5, 1.5]))
        risk = honest_risk(debt, trained_share)
        w = rng.uniform(0.2, 3, len(bad)) * (1 + bad) if weighted else np.ones(len(bad))
        verdict = verdict_on(of_risks(risk, bad, w, threshold))
        check(verdict, risk, risk >= (threshold or 0.5), bad, w, threshold)
        seen |= statuses(verdict).items()
    assert len(seen) == 9


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 13))]
)
def test_train_evaluate_and_the_report_give_one_true_verdict(seed, cli, tmp_path):
    rng = np.random.default_rng(seed)
    trained_share, share, weighted, threshold = drawn(rng)
    for name, rows, part in (("data", 500, trained_share), ("test", 700, share)):
        debt, bad = loans(rng, rows, part)
        w = rng.integers(1, 5, rows) if weighted else np.ones(rows)
        frame = pd.DataFrame({"debt": debt, "age": rng.normal(size=rows), "w": w})
        frame.assign(y=np.where(bad, *CLASSES)).to_csv(tmp_path / f"{name}.csv", index=False)
    trained = train(
        tmp_path / "data.csv", target="y", test=tmp_path / "test.csv", out=tmp_path / "m",
        weight="w", positive="default", threshold=threshold, hidden=[8], epochs=15,
    )  # fmt: skip

    answers = load(trained.path).predict(frame)
    risk = np.array([answer["probabilities"]["default"] for answer in answers])
    flagged = np.array([answer["prediction"] == "default" for answer in answers])
    verdict = trained.verdict
    check(verdict, risk, flagged, bad, w, threshold)
    report = html.unescape((trained.path / "report.html").read_text(encoding="utf-8"))
    assert ('class="verdict good"' in report) == (set(statuses(verdict).values()) == {"holds"})
    evaluated = cli("evaluate", trained.path, tmp_path / "test.csv", "--weight=w").out
    again = cli("evaluate", trained.path, tmp_path / "data.csv")
    assert "was trained on data.csv" in again.err
    assert "Ranking" not in again.out
    for shown in (report, evaluated, cli("inspect", trained.path).out):
        assert verdict.headline in shown
        assert all(claim.evidence in shown and claim.advice in shown for claim in verdict.claims)


def test_control_the_checks_catch_a_verdict_on_other_rows():
    debt, bad = loans(np.random.default_rng(0), 1000, 0.3)
    risk, w = honest_risk(debt, 0.3), np.ones(1000)
    ranking, probabilities, decisions = verdict_on(of_risks(risk, bad, 1 + bad + (debt > 1))).claims
    with pytest.raises(AssertionError):
        check_ranking(ranking, risk, bad, w)
    with pytest.raises(AssertionError):
        check_probabilities(probabilities, risk, bad, w)
    with pytest.raises(AssertionError):
        check_decisions(decisions, risk >= 0.5, bad, w, None)


@pytest.mark.parametrize(
    ("distort", "status"),
    [
        (lambda p: p, "holds"),
        (lambda p: expit(logit(p) + 0.7), "fails"),
        (lambda p: expit(3 * logit(p)), "fails"),
        (lambda p: 0.25 + p / 2, "fails"),
    ],
)
def test_probabilities_fail_whether_their_mean_or_their_spread_is_off(distort, status):
    debt, bad = loans(np.random.default_rng(0), 2000, 0.5)
    found = statuses(verdict_on(of_risks(distort(honest_risk(debt, 0.5)), bad)))
    assert (found["ranking"], found["probabilities"]) == ("holds", status)


def test_a_rare_events_probabilities_fail_by_a_gap_of_under_one_point():
    debt, bad = loans(np.random.default_rng(0), 20_000, 0.003)
    assert statuses(verdict_on(of_risks(honest_risk(debt, 0.009), bad)))["probabilities"] == "fails"


@pytest.mark.parametrize(
    ("scale", "shift", "expected"),
    [(1, 0, "holds holds holds"), (1, 2, "holds fails holds"), (-1, 0, "fails fails fails")],
)
def test_more_classes_are_judged_by_every_classs_probability(scale, shift, expected):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(2000, 3))
    actual = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    stated = softmax(scale * logits + [shift, 0, 0], axis=1)
    verdict = verdict_on(Outcomes.of(stated, actual, np.ones(2000), "abc"))
    assert list(statuses(verdict).values()) == expected.split()
    auc = metrics.roc_auc_score(actual, stated, multi_class="ovr")
    assert said("# of the time", verdict.claims[0].evidence) == rounded(auc)


@pytest.mark.parametrize(("bias", "status"), [(0, "holds"), (0.87, "unproven"), (2, "fails")])
def test_a_regression_is_set_against_the_mean_of_the_rows_that_are_judged(bias, status):
    rng = np.random.default_rng(0)
    true, w = rng.normal(5, 1, 300), rng.uniform(1, 2, 300)
    guess = true + rng.normal(bias, 0.5, 300)
    (claim,) = verdict_on(Outcomes.of(guess[:, None], true, w)).claims
    mean = DummyRegressor().fit(true, true, sample_weight=w).predict(true)
    errors = [metrics.root_mean_squared_error(true, x, sample_weight=w) for x in (guess, mean)]
    assert said("is #, against # .* mean, #", claim.evidence) == rounded(*errors, mean[0])
    assert claim.status == status


def test_copies_are_no_evidence():
    rows = of_risks(np.array([0.01, 0.01, 0.99] * 50), np.array([False, False, True] * 50))
    assert verdict_on(rows).good
    copies = verdict_on(replace(rows, groups=np.arange(150) % 3))
    assert set(statuses(copies).values()) == {"unproven"}


def test_rows_of_one_class_show_nothing_to_hold():
    verdict = verdict_on(of_risks(np.full(500, 0.001), np.zeros(500, bool)))
    assert set(statuses(verdict).values()) == {"unproven"}
