"""A made-up table with numbers, categories and missing values."""

import numpy as np
import pandas as pd


def loans(count=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "income": rng.lognormal(10, 0.5, count).round(2),
            "age": rng.integers(18, 80, count),
            "rate": rng.uniform(0.5, 9, count).round(2),
            "région": rng.choice(["north", "south", "Zürich"], count),
            "children": rng.choice(["0", "1", "2", "3+"], count),
        }
    )
    risk = frame.rate / 2 - np.log(frame.income / 22_000) * 2 + (frame["région"] == "south") * 2
    frame["loss"] = (100 * risk + rng.normal(0, 20, count)).round(1)
    frame["outcome"] = np.where(frame.loss > 300, "default", "repaid")
    frame.loc[rng.random(count) < 0.05, "income"] = np.nan
    return frame


def records(frame):
    """Rows as JSON would hold them, without the targets."""
    frame = frame.drop(columns=["loss", "outcome"]).astype(object)
    return frame.where(frame.notna(), None).to_dict("records")


QUICK = {"hidden": (24, 16), "epochs": 12}
OUTCOME = {"target": "outcome", "ignore": ["loss"], **QUICK}
