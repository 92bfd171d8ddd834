import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchproof import InputError
from batchproof.schema.values import PLAIN, Notation, to_category, to_number, to_numbers


@pytest.mark.parametrize(
    ("cell", "decimal", "number"),
    [
        (" 3 ", None, 3),
        ("1,5", None, 1.5),
        ("1.234,5", None, 1234.5),
        ("1,234.5", None, 1234.5),
        ("1,234", ",", 1.234),
        ("1,234", ".", 1234),
        ("1.234", ",", 1234),
        ("1 234", None, 1234),
        ("$12.50", None, 12.5),
        ("7.1%", None, 0.071),
        ("\N{MINUS SIGN}2e-3", None, -0.002),
    ],
)
def test_numbers_are_read_as_people_write_them(cell, decimal, number):
    notation = Notation(decimal, decimal) if decimal else PLAIN
    assert to_number(cell, notation) == to_numbers([cell], notation)[0] == number


@pytest.mark.parametrize("cell", [None, math.nan, "", " ", "NA", "n/a", "?", "NULL"])
def test_missing_markers_mean_the_same_in_both_kinds_of_column(cell):
    assert math.isnan(to_number(cell))
    assert to_category(cell) is None


@pytest.mark.parametrize("cell", ["1,234", "1_0", "inf", 1e39, 10**400, True, [1], "0x10", "1.2.3"])
def test_what_is_not_plainly_a_float32_is_refused(cell):
    with pytest.raises(InputError, match="In row 1"):
        to_numbers([1, cell])


def test_a_category_does_not_depend_on_its_type_but_a_code_keeps_its_zeros():
    assert {to_category(cell) for cell in (3, 3.0, "3", " 3.0 ", np.int8(3))} == {"3"}
    assert to_category("007") == "007"


@given(st.floats(allow_nan=False, allow_infinity=False, width=32))
def test_a_float_survives_being_written(number):
    assert to_number(repr(number)) == to_numbers([repr(number)])[0] == number
