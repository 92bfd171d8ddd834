"""Two classes, one of them rare: the ensemble, weights and a threshold."""

import numpy as np
import pandas as pd
import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.folder import open_bundle
from batchproof.bundle.manifest import Table
from batchproof_training import train
from batchproof_training.data.target import with_decision
from batchproof_training.fit import loop
from batchproof_training.fit.ensemble import merge
from batchproof_training.fit.network import forward, initialise
from batchproof_training.fit.norms import Moments
from batchproof_training.fit.optimisation import AdamW
from batchproof_training.fit.recipe import choose_recipe
from tests.loans import OUTCOME, QUICK, loans


def test_merged_members_give_the_average_of_their_outputs():
    rng = np.random.default_rng(0)
    members = [initialise([4, 3, 5, 2], "batch", rng) for _ in range(3)]
    frozen = [[Moments(*rng.uniform(0.1, 0.3, (2, 1, n))) for n in (3, 5)] for _ in members]
    x = rng.normal(size=(9, 4))
    apart = [
        forward(member, x, moments)[0] for member, moments in zip(members, frozen, strict=True)
    ]
    network, moments = merge(members, frozen)
    np.testing.assert_allclose(forward(network, x, moments)[0], np.mean(apart, axis=0), atol=1e-6)


def test_an_ensemble_uses_every_row_folds_whole_and_sees_a_rare_large_amount(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"amount": rng.lognormal(4, 1.3, 6000), "age": rng.normal(40, 9, 6000)})
    frame["fraud"] = rng.random(6000) < np.where(frame.amount > 1500, 0.9, 0.04)
    trained = train(frame, out=tmp_path)
    stats = open_bundle(tmp_path).stats()
    assert (stats.rows, trained.validation.rows) == (6000, 6000)
    assert [norm.folded for norm in stats.norms] == [True, True]
    usual, large = load(tmp_path).predict([[900, 40], [4000, 40]])
    assert list(usual["probabilities"].values())[1] < 0.35
    assert list(large["probabilities"].values())[1] > 0.75


def test_validation_does_not_flatter_an_ensemble_on_noise(tmp_path):
    rng = np.random.default_rng(0)
    trained = train((rng.normal(size=(600, 30)), rng.integers(0, 2, 600)), out=tmp_path)
    assert trained.validation.auc < 0.6


def test_weights_set_how_much_a_row_counts(tmp_path):
    frame = pd.DataFrame({"x": np.arange(400) // 2 % 5, "y": np.arange(400) % 2})
    train(
        frame.assign(w=1 + 8 * frame.y), target="y", weight="w", out=tmp_path, hidden=[8], epochs=40
    )
    assert load(tmp_path).predict([{"x": 2}])[0]["probabilities"]["1"] == pytest.approx(
        0.9, abs=0.05
    )


def test_a_threshold_moves_predictions_and_the_hash_and_no_probability(models, tmp_path):
    train(loans(), out=tmp_path, positive="default", threshold=0.1, **OUTCOME)
    plain, eager = load(models / "batch-exact"), load(tmp_path)
    assert plain.model_hash != eager.model_hash
    for before, after in zip(*(m.predict(loans(seed=1)) for m in (plain, eager)), strict=True):
        assert before["probabilities"] == after["probabilities"]
        assert (after["prediction"] == "default") == (after["probabilities"]["default"] >= 0.1)


@pytest.mark.parametrize(
    ("target", "threshold"), [("outcome", 1.5), ("loss", 0.5), ("région", 0.5)]
)
def test_a_threshold_needs_two_classes_and_a_probability(target, threshold, tmp_path):
    with pytest.raises(BatchproofError, match="A threshold is a probability"):
        train(loans(), target=target, threshold=threshold, out=tmp_path, **QUICK)


def with_share(defaults):
    return loans(200).assign(outcome=["default"] * defaults + ["repaid"] * (200 - defaults))


@pytest.mark.parametrize("defaults", [91, 100, 109])
def test_a_threshold_needs_its_class_where_neither_is_clearly_rarer(defaults, tmp_path):
    with pytest.raises(BatchproofError, match="--positive default or --positive repaid"):
        train(with_share(defaults), threshold=0.2, out=tmp_path, **OUTCOME)


@pytest.mark.parametrize(
    ("defaults", "positive", "index"), [(90, None, 0), (110, None, 1), (150, "DEFAULT", 0)]
)
def test_a_threshold_is_for_the_positive_class_or_else_the_rarer(defaults, positive, index):
    frame = with_share(defaults)
    table = Table((), "outcome", ("default", "repaid"), ())
    target = (frame.outcome == "repaid").to_numpy(float)
    assert with_decision(table, target, positive, 0.2).threshold == (index, 0.2)


@pytest.mark.parametrize(
    ("target", "positive", "message"),
    [
        ("outcome", "late", "no class 'late'"),
        ("loss", 0, "two classes"),
        ("région", "south", "two"),
    ],
)
def test_the_positive_class_is_one_of_two(target, positive, message, tmp_path):
    with pytest.raises(BatchproofError, match=message):
        train(loans(), target=target, positive=positive, out=tmp_path, **QUICK)


def test_everything_speaks_of_the_positive_class_even_if_it_is_the_commoner(cli, tmp_path):
    with_share(150).to_csv(data := tmp_path / "loans.csv", index=False)
    model, options = tmp_path / "model", ["--target=outcome", "--hidden=4", "--epochs=1"]
    about = "PR-AUC is that of the class 'default'."
    assert about in cli("train", data, "--out", model, "--positive=default", *options).out
    assert about in cli("evaluate", model, data).out
    assert "Positive class: default" in cli("inspect", model).out
    assert "“repaid”" not in (model / "1/report.html").read_text(encoding="utf-8")


def test_columns_that_do_not_help_fade_from_the_first_layer():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 20)).astype(np.float32)
    y = (x[:, 0] * x[:, 1] + rng.normal(0, 0.3, 2000) > 0.8).astype(int)
    recipe = choose_recipe(2000, 20, 2, hidden=[32], norm="batch", freeze="running", epochs=12)

    def noise_to_signal():
        examples = loop.Examples(x, y, np.ones(2000, np.float32))
        fitted = loop.fit(examples, [np.arange(200)], recipe, np.random.default_rng(0), str)
        sizes = np.linalg.norm(fitted.network.layers[0].weights, axis=1)
        return sizes[2:].mean() / sizes[:2].mean()

    gated = noise_to_signal()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "GatedAdamW", AdamW)
        assert gated < noise_to_signal() / 2
