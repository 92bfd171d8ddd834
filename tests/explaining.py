"""Reasons as arrays, and Shapley values straight from their definition."""

import math

import numpy as np
import onnx
import pandas as pd
import pytest

import batchproof


def imported(folder, source, **options):
    if isinstance(source, onnx.ModelProto):
        onnx.save(source, source := folder / "in.onnx")
    return batchproof.load(batchproof.export(source, out=folder / "m", **options))


def effects(answers, key="contribution"):
    """[rows, columns], with the columns in alphabetical order."""
    by_name = [{r["column"]: r[key] for r in answer["reasons"]} for answer in answers]
    return np.array([[row[name] for name in sorted(row)] for row in by_name])


def assert_explains(model, rows, **options):
    answers = model.explain(rows, **options)
    for answer, plain in zip(answers, model.predict(rows), strict=True):
        reasons, about = answer["reasons"], answer["explained"]
        assert answer == plain | {"reasons": reasons, "explained": about}
        gap = about["at_row"] - about["at_reference"]
        assert math.fsum(r["contribution"] for r in reasons) == pytest.approx(gap, 1e-13, 1e-13)
    return answers


def by_definition(score, rows, reference):
    """Like `effects`. `score` is given a frame with every mixture of a row and a reference row."""
    names, both = sorted(rows), pd.concat([rows, reference], ignore_index=True)
    row, other, kept = np.indices((len(rows), len(reference), 2 ** len(names))).reshape(3, -1)
    mixed = {
        name: both[name].array[np.where(kept >> names.index(name) & 1, row, len(rows) + other)]
        for name in rows
    }
    worth = np.reshape(score(pd.DataFrame(mixed)), (len(rows), len(reference), -1))
    worth, sets, values = worth.mean(axis=1, dtype=float), np.arange(2 ** len(names)), []
    for bit in 1 << np.arange(len(names)):
        without = sets[sets & bit == 0]
        ways = [len(names) * math.comb(len(names) - 1, size) for size in np.bitwise_count(without)]
        values.append(((worth[:, without | bit] - worth[:, without]) / ways).sum(axis=1))
    return np.array(values).T
