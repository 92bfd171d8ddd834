import numpy as np
import pytest

from batchproof import BatchproofError
from batchproof.schema import (
    TableInput,
)
from batchproof.schema.table_input import FEATURES
from batchproof.tables.chunk import Chunk
from batchproof_training.data.dataset import encode, read_columns
from batchproof_training.data.loading import as_chunk

ROWS = 600
SHUFFLED = np.random.default_rng(0).permutation(ROWS).tolist()


def cycle(*cells):
    return [cells[row % len(cells)] for row in range(ROWS)]


def table_of(declared=None, **columns):
    usual = {"age": cycle(20, 31, 45), "y": cycle("no", "yes")}
    return Chunk("t.csv", usual | columns, declared=declared or {})


def read(chunk, **options):
    return read_columns(chunk, "y", None, (), **options)


def kind_of(name, cells, declared=None, **options):
    column = read(table_of({name: declared}, **{name: cells}), **options)[1][-1].column
    return column and column.kind


def encoded(table, cells):
    """What the last column makes of cells: the same whether they come by row or by column."""
    schema, name = TableInput.trained(table), table.columns[-1].name
    by_row = schema.check(schema.encode_rows([[20, cell] for cell in cells]))
    by_column = schema.encode_columns({"age": [20] * len(cells), name: cells})
    np.testing.assert_array_equal(by_row[FEATURES], by_column[FEATURES])
    return [None if np.isnan(value) else value for value in by_row[FEATURES][:, 1].tolist()]


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("zip", cycle("02860", "90210"), "category"),
        ("zip", cycle(*(f"{n:05}" for n in range(30)), "K1A"), "category"),
        ("share", cycle("0", "0.5", "01"), "number"),
        ("card", cycle(*range(10**14, 10**14 + 9)), "category"),
        ("branch", cycle(*range(10**9, 10**9 + 9)), "category"),
        ("account_number", [10**5 + 977 * n for n in SHUFFLED], None),
        ("holder", [10**9 + 99_991 * n for n in SHUFFLED], None),
        ("serial", [f"{7 * n:06}" for n in SHUFFLED], None),
        ("row_index", SHUFFLED, None),
        ("Unnamed: 0", SHUFFLED, None),
        ("air_quality_index", [3 * n for n in SHUFFLED], "number"),
        ("price", [10**5 + 977 * n for n in SHUFFLED], "number"),
        ("revenue", [99_991 * n**2 for n in SHUFFLED], "number"),
        ("room_number", cycle(1, 2, 3), "number"),
    ],
)
def test_codes_and_ids_are_not_quantities_unless_the_user_says_so(name, cells, kind):
    assert kind_of(name, cells) == kind
    assert kind_of(name, cells, category=[name]) == "category"
    if "K1A" not in cells:
        assert kind_of(name, cells, number=[name]) == "number"


@pytest.mark.parametrize(
    ("declared", "cells", "kind"),
    [
        ("category", cycle(1, 2, 3), "category"),
        ("text", cycle("1", "2", "3"), "category"),
        ("text", [f"{n}.25" for n in SHUFFLED], "number"),
        ("boolean", cycle(True, False, None), "category"),
        ("timestamp", cycle(1, 2, 3), None),
    ],
)
def test_a_declared_type_is_believed_and_can_be_overruled(declared, cells, kind):
    assert kind_of("x", cells, declared) == kind
    assert kind_of("x", cells, declared, number=["x"]) == "number"


def test_a_word_among_numbers_offers_category_which_keeps_codes_as_written():
    chunk = table_of(x=cycle("250.1", "250.10", "428.0", "V58.61", *map(str, range(500, 512))))
    with pytest.raises(BatchproofError, match=r"row 4, column 'x'.*--category"):
        read(chunk)
    table, _ = read(chunk, category=["x"])
    assert encoded(table, ["250.1", "250.10", "428.0", 428, "250.100"]) == [0, 1, 2, 2, -1]


def test_a_code_that_lost_its_zeros_is_still_known():
    table, _ = read(table_of(x=cycle("02860", "90210")))
    assert encoded(table, ["02860", 2860, "2860.0", 2861]) == [0, 0, 0, -1]


@pytest.mark.parametrize("cells", [("False", "True"), (False, True), (0, 1), ("0", "true", "1")])
@pytest.mark.parametrize("options", [{}, {"number": ["x"]}])
def test_true_is_1_both_ways(cells, options):
    table, _ = read(table_of(x=cycle(*cells)), **options)
    assert encoded(table, [0, "0", False, "FALSE", 1.0, "1", True, "true"]) == [0] * 4 + [1] * 4


def test_a_usual_marker_is_named_with_the_way_to_keep_it():
    chunk = table_of(y=cycle("EU", "NA", "AS"), x=cycle("a", "b", "?"))
    table, readings = read(chunk)
    assert "'?' read as missing; --missing" in readings[-1].detail
    assert "'NA' read as missing; --missing" in encode(chunk, table).notices[0]
    with pytest.raises(BatchproofError, match=r"only one value.*'-'.*--missing"):
        read(table_of(y=cycle("+", "-")))


def test_given_markers_replace_the_usual_ones():
    chunk = table_of(y=cycle("EU", "NA", "void"), x=cycle("NA", "b", "void"))
    table, _ = read(chunk, missing=["Void"])
    assert (table.classes, table.missing) == (("EU", "NA"), ("Void",))
    assert len(encode(chunk, table).target) == 400
    assert encoded(table, ["NA", "VOID", "", None, np.nan]) == [1, None, None, None, None]


def test_a_marker_that_is_a_number_counts_however_it_is_written():
    table, readings = read(table_of(x=cycle(1.5, 2.5, -999)), missing=["-999"])
    assert readings[-1].detail == "1.5 to 2.5; 200 missing"
    assert encoded(table, [-999, -999.0, "-999.00", 2]) == [None, None, None, 2]


def test_a_rare_category_is_not_unseen_and_both_survive_being_put_in_words():
    table, _ = read(table_of(x=["shop 000"] * 5 + [f"shop {n % 290:03}" for n in range(ROWS - 5)]))
    schema = TableInput.trained(table)
    inputs = schema.encode_rows([[20, "shop 000"], [20, "Shop 289"], [20, "shop 290"]])
    assert schema.columns.unseen(inputs) == [(2, "x")]
    assert len(table.columns[-1].rare) == 4 * (290 - 256)
    words = schema.decode(inputs)
    assert [row["x"] for row in words] == ["shop 000", "(rare)", "(unseen)"]
    np.testing.assert_array_equal(schema.encode_rows(words)[FEATURES], inputs[FEATURES])


@pytest.mark.parametrize(("rows", "named"), [(4, ("a", "b")), (5, ("a", "Ann Lee", "b"))])
def test_a_category_in_under_five_rows_is_known_but_not_named(rows, named):
    cells = ["Ann Lee"] * rows + ["Bo Li"] + cycle("a", "b")[rows + 1 :]
    table, _ = read(table_of(x=cells))
    assert table.columns[-1].categories == named
    ann, again, bo, stranger = encoded(table, ["Ann Lee", " ann lee", "Bo Li", "Cy"])
    assert (ann, stranger) == (again, -1)
    assert len({ann, bo, stranger}) == 3


@pytest.mark.parametrize(
    ("common", "rare", "same"), [("90210", "02860", 2860), (False, True, 1), ("0", "1", True)]
)
def test_a_rare_category_is_found_under_its_other_spelling(common, rare, same):
    table, _ = read(table_of(x=[rare, *cycle(common)[1:]]), category=["x"])
    assert encoded(table, [same]) == encoded(table, [rare]) != [-1]


def test_rare_codes_that_differ_only_in_zeros_stay_apart():
    cells = ["250.1", "250.10", "7", *cycle("007", "V58")[3:]]
    table, _ = read(table_of(x=cells), category=["x"])
    assert len({*encoded(table, cells), -1}) == 6


@pytest.mark.parametrize("declared", [None, "text", "category"])
def test_a_column_of_addresses_is_an_id_however_often_each_occurs(declared):
    cells = cycle("ann@example.org", "Bo Li <bo.li+shop@mail.example.com>", "none")
    assert kind_of("contact", cells, declared) is None
    assert kind_of("contact", cells, declared, category=["contact"]) == "category"
    assert kind_of("lot", cycle("10@2.50", "5@1.25"), declared) == "category"


def test_a_new_label_is_counted_as_wrong_unless_all_are_new():
    table, _ = read(table_of())
    tested = encode(table_of(y=["maybe", *cycle("no", "yes.")[1:]]), table)
    assert tested.target[:3].tolist() == [-1, 1, 0]
    assert tested.notices == [
        "Counted as wrong 1 row of t.csv whose 'y' is new. The first is row 1."
    ]
    assert "is new: 'maybe'." in encode(table_of(y=cycle("no", "maybe")), table).notices[0]
    with pytest.raises(BatchproofError, match="none of the model's classes"):
        encode(table_of(y=cycle("a", "b")), table)


@pytest.mark.parametrize("weight", ["W", -1])
def test_weights_are_no_feature_and_a_test_file_may_lack_them(weight):
    chunk = table_of(w=cycle("0", "2.5", ""), y=cycle("no", "yes", ""))
    table, _ = read(chunk, weight=weight)
    assert [column.name for column in table.columns] == ["age"]
    assert encode(chunk, table, weight).weights[:3].tolist() == [0, 2.5, 0]
    assert set(encode(table_of(), table, weight).weights) == {1}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ((1, -1), "row 2, column 'w': The weight is -1"),
        ((1, None), "row 2, column 'w': The weight is missing"),
        ((1, np.inf), "row 2, column 'w'"),
        ((0,), "Every weight is 0"),
    ],
)
def test_a_bad_weight_is_refused_with_its_row(cells, message):
    chunk = table_of(w=cycle(*cells))
    with pytest.raises(BatchproofError, match=message):
        encode(chunk, read(chunk, weight="w")[0], "w")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"category": ["age"], "number": [0]}, "both --category and --number"),
        ({"weight": "y"}, "is the target"),
        ({"category": ["agee"]}, "Close names: 'age'"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, message):
    with pytest.raises(BatchproofError, match=message):
        read(table_of(), **options)


def test_a_marker_that_is_a_number_is_missing_in_a_file_too(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "1.5,no\n-999,yes\n2.5,no\n" * 3)
    chunk = as_chunk(tmp_path / "t.csv", ["y"])
    features = encode(chunk, read(chunk, missing=["-999"])[0]).features
    np.testing.assert_array_equal(features[:3, 0], [1.5, np.nan, 2.5])
