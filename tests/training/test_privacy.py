"""A bundle spells no category that may be one person's, and predicts as well for it."""

import numpy as np
import pandas as pd
import pytest

from batchproof import load
from batchproof_training import train

SECRETS = ["owes-her-brother", "ann.lee@example.org", "bo@example.com", "stall-", "fled-abroad"]


@pytest.fixture(scope="module")
def market():
    """Each stall has three rows, and alone says whether they are late."""
    stall = np.arange(180) % 60
    frame = pd.DataFrame({"stall": [f"stall-{n}" for n in stall], "late": stall % 3 == 0})
    frame["weight"] = np.random.default_rng(0).normal(size=180)
    frame["note"] = [SECRETS[0], *[SECRETS[1]] * 9, *["by post", "by phone"] * 85]
    frame["contact"] = [SECRETS[2], "cy@example.com"] * 90
    return frame


@pytest.fixture(scope="module")
def trained(market, tmp_path_factory):
    test = market.assign(weight=market.weight + 0.1, late=[SECRETS[4], *market.late[1:]])
    out = tmp_path_factory.mktemp("models") / "market"
    return train(market, target="late", test=test, out=out, hidden=[32], epochs=40)


def test_no_file_spells_a_rare_value_or_an_address(trained):
    stored = b"".join(path.read_bytes() for path in trained.path.iterdir())
    assert [secret for secret in SECRETS if secret.encode() in stored] == []
    assert b"by phone" in stored


def test_rare_categories_are_still_told_apart(trained):
    assert trained.test.value > 0.95 > 0.7 > trained.test.baseline


def test_a_rare_category_is_neither_unseen_nor_spelled_in_reasons(trained, market):
    rows = [market.iloc[0].to_dict(), market.iloc[0].to_dict() | {"stall": "another"}]
    known, new = load(trained.path).explain(rows)
    values = {reason["column"]: reason["value"] for reason in known["reasons"]}
    assert (values["stall"], values["note"]) == ("(rare)", "(rare)")
    assert (known.get("unseen"), new["unseen"]) == (None, ["stall"])
