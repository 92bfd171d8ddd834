"""`promote` warns of the requests that a version would refuse, judged by sending them."""

import shutil

import pytest

import batchproof
from batchproof import InputError, load
from batchproof_training import train
from tests.graphs import export, simple
from tests.loans import OUTCOME, loans, records

ROWS = records(loans(20, seed=3))


@pytest.fixture
def model(models, tmp_path):
    batchproof.promote(model := shutil.copytree(models / "batch-exact", tmp_path / "m"), 1)
    return model


def add_version(model, frame):
    return load(train(frame, out=model, **OUTCOME | {"epochs": 1}).path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda frame: frame.assign(debt=frame.rate * 2), "needs a value for 'debt'"),
        (lambda frame: frame.assign(région=frame.rate), "takes only numbers for 'région'"),
    ],
)
def test_a_version_that_refuses_todays_rows_is_promoted_with_a_warning(model, cli, change, words):
    with pytest.raises(InputError):
        add_version(model, change(loans())).predict(ROWS)
    result = cli("promote", model, 2)
    assert result.err == f"warning: Unlike version 1, version 2 {words}.\n"
    assert (result.status, load(model).version) == (0, "2")


def test_fewer_columns_matter_only_to_rows_that_are_lists(model):
    assert len(add_version(model, loans().drop(columns="age")).predict(ROWS)) == len(ROWS)
    with pytest.warns(UserWarning, match="a list as 'income', 'rate', 'région'") as caught:
        assert batchproof.promote(model, 2) == model / "2"
    assert [warning.filename for warning in caught] == [__file__]


def test_control_the_same_columns_give_no_warning(model, cli):
    add_version(model, loans(seed=1))
    assert cli("promote", model, 2).err == ""


def test_another_shape_is_named(tmp_path, cli):
    for width in (2, 3):
        export(simple(width, "y = Neg(x)"), tmp_path)
    assert "version 1 takes 'x' as float32 [2]" in cli("promote", tmp_path, 1).err
