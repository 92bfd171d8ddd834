"""A table for pipelines, and the comparison of an exported model with its own library."""

import warnings

import numpy as np
import pandas as pd

import batchproof

NUMBERS, TEXTS, CODES = ["weight", "visits", "dose"], ["ward", "insurer"], ["floor"]


def patients(count, seed, blanks=0.0):
    """`visits` has many ties, `insurer` has rare values, and `floor` is a category in numbers."""
    rng = np.random.default_rng(seed)
    insurers = ["state", "NA", "private", "None", "abroad"]
    frame = pd.DataFrame({
        "weight": rng.lognormal(4.3, 0.3, count).round(1),
        "visits": 1.0 + rng.poisson(3, count),
        "dose": rng.uniform(0.1, 2, count).round(2),
        "ward": rng.choice(["east", "West", "west"], count).astype(object),
        "insurer": rng.choice(insurers, count, p=[0.5, 0.25, 0.19, 0.03, 0.03]).astype(object),
        "floor": rng.choice([-1.0, 2.0, 7.0], count),
    })  # fmt: skip
    gone = rng.random(frame.shape) < blanks
    risk = np.log(frame.weight) * 2 - frame.dose + frame.visits % 3 + (frame.ward == "west")
    risk += (frame.floor == 2) + 2.0 * gone[:, 0] - 2.0 * gone[:, 4] + rng.normal(0, 0.7, count)
    return frame.mask(gone), risk.to_numpy() - 4


def classes_from(risk, count):
    edges = np.quantile(risk, np.linspace(0, 1, count + 1)[1:-1] * 0.9)
    return np.array(["low", "high", "acute"])[np.digitize(risk, edges)]


def fit(model, rows, target, **options):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(rows, target, **options)


def exported(model, folder, rows, **options):
    options = {"calibrate": rows, "arithmetic": "exact", **options}
    return batchproof.load(batchproof.export(model, out=folder, **options))


def assert_same_answers(ours, model, rows):
    answers = ours.predict(rows)
    with warnings.catch_warnings(action="ignore"):
        predicted = model.predict(rows)
        probabilities = model.predict_proba(rows) if hasattr(model, "predict_proba") else None
    if not hasattr(model, "classes_") or not len(model.classes_):
        values = [answer["prediction"] for answer in answers]
        np.testing.assert_allclose(values, predicted, rtol=1e-5, atol=1e-5)
        return
    if probabilities is not None:
        by_class = [x.get("class_probabilities") or x["probabilities"] for x in answers]
        in_order = [[own[str(name)] for name in model.classes_] for own in by_class]
        np.testing.assert_allclose(in_order, probabilities, atol=2e-5)
    assert [str(answer["prediction"]) for answer in answers] == list(map(str, np.ravel(predicted)))
