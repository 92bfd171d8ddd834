import shutil

import msgspec
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from batchproof import BatchproofError, export, load
from batchproof.bundle.decision import Decision, check_successor, read_threshold
from batchproof.bundle.folder import open_bundle, promote, versions, write_bundle
from tests.loans import loans

NAMES = ("malignant", "benign")


@pytest.fixture
def model(ready, tmp_path):
    """A trained model with a cutoff of 0.3 for `malignant`."""
    bundle = open_bundle(ready).in_memory()
    table = msgspec.structs.replace(bundle.manifest.table, classes=NAMES, threshold=(0, 0.3))
    write_bundle(tmp_path, msgspec.structs.replace(bundle.manifest, table=table), bundle.held)
    return tmp_path


@pytest.mark.parametrize(
    ("new", "missing"),
    [
        (Decision(NAMES), "--threshold 0.3"),
        (Decision(("M", "B"), "M", 0.3, "M"), "class names"),
        (Decision(NAMES, None, 0.3, "benign"), "--positive malignant"),
    ],
)
def test_a_version_that_would_go_live_must_keep_what_decides(model, new, missing):
    with pytest.raises(BatchproofError, match=missing):
        check_successor(model, new, drops_cutoff=False)
    promote(model, "1")
    check_successor(model, new, drops_cutoff=False)


def test_a_change_that_was_asked_for_goes_live(model):
    check_successor(model, Decision(NAMES[::-1], None, 0.4, "malignant"), drops_cutoff=False)
    check_successor(model, Decision(NAMES, "benign", 0.7, "benign"), drops_cutoff=False)
    check_successor(model, Decision(("M", "B")), drops_cutoff=True, renames_classes=True)


def test_a_broken_newest_version_does_not_hide_the_one_in_service(model, ready):
    (shutil.copytree(ready, model / "2") / "model.onnx").write_bytes(b"cut short")
    with pytest.raises(BatchproofError, match="replace version 1 "):
        check_successor(model, Decision(NAMES), drops_cutoff=False)


def test_a_threshold_is_a_number_or_none():
    assert [read_threshold(x) for x in (0.2, "0.2", "None", None)] == [0.2, 0.2, "none", None]
    with pytest.raises(BatchproofError, match="This is 'off'"):
        read_threshold("off")


def test_exporting_again_does_not_lose_the_cutoff(tmp_path):
    rows = np.float32([[-2], [-1], [1], [2]])
    fitted, named = LogisticRegression().fit(rows, [0, 0, 1, 1]), {"classes": ["keeps", "leaves"]}
    decided = named | {"positive": "leaves"}
    export(fitted, out=tmp_path, threshold=0.1, **decided)
    for options, missing in [({}, "class names"), (named, "--positive leaves"), (decided, "0.1")]:
        with pytest.raises(BatchproofError, match=missing):
            export(fitted, out=tmp_path, **options)
    assert len(versions(tmp_path)) == 1
    assert load(tmp_path).predict([[-1]])[0]["prediction"] == "leaves"

    export(fitted, out=tmp_path, threshold="none", **decided)
    assert load(tmp_path).predict([[-1]])[0]["prediction"] == "keeps"


def test_training_again_does_not_lose_the_cutoff_or_move_it_to_the_other_class(cli, tmp_path):
    def train(frame, *flags):
        frame.drop(columns="loss").to_csv(data := tmp_path / "loans.csv", index=False)
        quick = "--hidden=4", "--epochs=1"
        return cli("train", data, "--target=outcome", "--out", tmp_path / "m", *quick, *flags)

    usual = loans(80).assign(outcome=["default"] * 20 + ["repaid"] * 60)
    crisis = usual.assign(outcome=["default"] * 60 + ["repaid"] * 20)
    assert train(usual, "--threshold=0.2").status == 0
    for result, missing in [
        (train(usual), "--threshold 0.2"),
        (train(crisis, "--threshold=0.2"), "--positive default"),
        (train(usual.replace({"default": "D", "repaid": "R"}), "--threshold=none"), "class names"),
    ]:
        assert (result.status, missing in result.err) == (2, True)

    assert train(usual, "--threshold=none").status == 0
    assert open_bundle(tmp_path / "m").manifest.table.threshold is None
    assert "version 1 lacks" not in cli("promote", tmp_path / "m", "1").err
    assert "lacks the cutoff" in cli("promote", tmp_path / "m", "2").err
