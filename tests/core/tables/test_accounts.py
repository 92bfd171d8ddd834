"""No row or column is dropped or added in silence, however the table is packed."""

import bz2
import datetime
import gzip
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchproof import BatchproofError
from batchproof.tables import header
from batchproof.tables.chunk import concatenate
from batchproof.tables.frames import read_frame
from batchproof.tables.readers import read_table
from batchproof.tables.totals import without_subtotals

SHOPS = "shop,sales,staff\na,10.5,1\nb,20,2\nc,30,3\nd,40,4\n"


@pytest.fixture
def read(tmp_path):
    def read(content=None, name="t.csv", expect=(), **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return concatenate(read_table(tmp_path / name, expect, **options))

    return read


def cells(table):
    return {name: list(column) for name, column in table.columns.items()}


def test_an_empty_row_names_its_line(read):
    assert read("x,y\n1,2\n,\n\n3,4\n").notices == ["Skipped line 3 of t.csv: every cell is empty."]
    assert "line 3 " in read("x\n1\n\n3\n").notices[0]
    (notice,) = read("x,y\n" + "1,2\n" * 1500 + " ,\n1,2\n,\n").notices
    assert notice.endswith("1502, 1504.")


@pytest.mark.parametrize("rows_a_chunk", [1, 100])
@pytest.mark.parametrize(
    "foot",
    ["Total,100.5,10", "GRAND TOTAL:,100.5,", ",100.5,10", "Sum,100.5,10\nAverage,25.125,2.5"],
)
def test_totals_are_left_out(read, monkeypatch, foot, rows_a_chunk):
    monkeypatch.setattr(header, "CHUNK_CELLS", 3 * rows_a_chunk)
    table = read(SHOPS + foot)
    assert cells(table) == cells(read(SHOPS))
    assert table.notices[0] == "Left out line 6 of t.csv: it sums up the rows above."


def test_totals_cover_every_chunk(read):
    assert len(read("a,b\n" + "1,2\n" * 3000 + "3000,6000\n")) == 3000


@pytest.mark.parametrize(("foot", "notices"), [("Total,77,3", 1), ("e,500,90", 0), ("e,7,10", 0)])
def test_a_row_that_does_not_add_up_is_kept(read, foot, notices):
    table = read(SHOPS + foot)
    assert (len(table), len(table.notices)) == (5, notices)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet", "t.xlsx"])
def test_a_row_to_score_is_kept_though_it_is_the_sum_of_the_others(read, tmp_path, name):
    frame = pd.DataFrame({"items": [2, 3, 1, 6], "price": [15, 20, 5, 40]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    table = read(name=name, to_score=True)
    assert [float(cell) for cell in table.columns["price"]] == [15, 20, 5, 40]
    assert "is not named as one" in table.notices[0]


@pytest.mark.parametrize(
    ("foot", "rows"),
    [
        ("Total,100.5,10", 4),
        ("Total of all shops,100.5,10", 4),
        ("Average,25.125,2.5", 4),
        ("Total Wine,12,10", 5),
        ("All Saints,12,2.5", 5),
        ("average,12,2.5", 5),
    ],
)
def test_a_name_that_is_like_a_label_and_one_lucky_number_make_no_total(read, foot, rows):
    assert len(read(SHOPS + foot, to_score=True)) == rows


def test_subtotals_are_left_out_and_a_shop_named_total_is_not(read):
    east, west = "a,10.5,1\nb,20,2\n", "c,30,3\nd,40,4\n"
    sheet = f"shop,sales,staff\n{east}East Total,30.5,3\n{west}West Total,70,7\n"
    table = without_subtotals(read(sheet + "Grand Total,100.5,10\n"))
    assert cells(table) == cells(read(SHOPS))
    assert table.notices == [
        "Left out 3 rows that sum up those above them. The first is line 4 of t.csv."
    ]
    shops = read(f"shop,sales,staff\n{east}Total,12,3\n{west}Total,9,2\n{east}")
    assert len(without_subtotals(shops)) == 8


def test_a_json_key_counts_however_late_it_comes(read):
    table = read('{"x": NaN}\n' + '{"x": 1}\n' * 10_500 + '{"x": 1, "late": 2}\n', "t.jsonl")
    assert (table.columns["x"][0], table.columns["late"][-2:]) == (None, [None, 2])


@pytest.mark.parametrize("separator", ["\t", " ", ","])
def test_rs_header_is_one_name_short(read, separator):
    text = '"x"|"y"\n"1"|4.5|"no"\n"2"|3|"yes"\n"3"|3|"no"\n'.replace("|", separator)
    for expect in ((), ["y"], ["x", "y"]):
        table = read(text, "t.txt", expect)
        assert cells(table)["x"] == ["4.5", "3", "3"]
        assert list(table.index_notices(())) == ["column1"]


def test_an_index_is_known_in_csv_and_parquet(read, tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2.5, 0.5], "y": ["a", "b", "a"]}, index=[7, 3, 4])
    frame.to_parquet(tmp_path / "plain.parquet")
    frame.rename_axis("key").to_parquet(tmp_path / "named.parquet")
    assert list(read(frame.to_csv()).index_notices(())) == ["column1"]
    assert list(read(name="plain.parquet").index_notices(())) == ["__index_level_0__"]
    assert list(read(name="named.parquet").index_notices(())) == ["key"]
    assert read(name="named.parquet").index_notices(["key"]) == {}


def test_parquet_declares_its_types(read, tmp_path):
    columns = {
        "category": pa.array(["007", None]).dictionary_encode(),
        "boolean": pa.array([True, None]),
        "timestamp": pa.array([1000, None], pa.timestamp("ns")),
        "text": pa.array(["é".encode(), None]),
        "number": pa.array([1, None]),
    }
    fine = pa.array([1, None], pa.timestamp("ns"))
    pq.write_table(pa.table(columns | {"fine": fine}), tmp_path / "t.parquet")
    table = read(name="t.parquet")
    assert table.declared == {name: name for name in columns} | {"fine": "timestamp"}
    moment = datetime.datetime(1970, 1, 1, microsecond=1)
    first = ["007", True, moment, "é", 1, "1970-01-01 00:00:00.000000001"]
    assert list(cells(table).values()) == [[cell, None] for cell in first]


def test_a_partitioned_folder_is_one_table(read, tmp_path):
    parts = {
        "zip=01/part.10.parquet": {"x": [2.5], "late": ["a"]},
        "zip=01/part.2.parquet": {"x": [1]},
        "zip=a%20b/0": {"x": [3]},
    }
    for name, columns in parts.items():
        (tmp_path / "t" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / "t" / name)
    (tmp_path / "t" / "_SUCCESS").touch()
    expected = {"x": [1, 2.5, 3], "late": [None, "a", None], "zip": ["01", "01", "a b"]}
    assert cells(read(name="t")) == expected
    (tmp_path / "t" / "more.csv").write_text(SHOPS)
    with pytest.raises(BatchproofError, match=r"only Parquet files: more\.csv is not one"):
        read(name="t")


@pytest.mark.parametrize("packing", [gzip, bz2, lzma])
def test_compression_is_known_by_its_bytes(read, packing):
    assert cells(read(packing.compress(SHOPS.encode()))) == cells(read(SHOPS))


def test_a_zip_is_read_or_called_what_it_is(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/shops.csv", SHOPS)
        archive.writestr("__MACOSX/in/._shops.csv", "")
    assert cells(read(name="t.zip")) == cells(read(SHOPS))
    with pytest.raises(BatchproofError, match="Cannot read"):
        read((tmp_path / "t.zip").read_bytes()[:60], "cut.zip")
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("more.csv", SHOPS)
    with pytest.raises(BatchproofError, match="a zip archive of 2 files"):
        read(name="t.zip")


def test_the_sheet_with_the_columns_is_read(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["x", "y"]}).to_excel(book, sheet_name="Notes", index=False)
        pd.DataFrame({"x": [1], "y": [2]}).to_excel(book, sheet_name="Data", index=False)
    table = read(name="t.xlsx", expect=["y"])
    assert cells(table) == {"x": [1], "y": [2]}
    assert table.notices == ["Read the sheet 'Data' of t.xlsx, and not 'Notes'."]
    assert "it also has 'Data'" in read(name="t.xlsx", expect=["z"]).source


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_named_and_never_guessed(read, encoding):
    content = ("x,city\n" + "1,Málaga\n" * 1100).encode(encoding)
    assert set(read(content, encoding=encoding).columns["city"]) == {"Málaga"}
    with pytest.raises(BatchproofError, match=r"not UTF-8 text.* --encoding"):
        read(content)
    for name in ("nonsense", "base64"):
        with pytest.raises(BatchproofError, match="is not a text encoding"):
            read(content, encoding=name)


def test_a_frame_declares_its_types_and_owns_up_to_its_index():
    frame = pd.DataFrame(
        {
            "category": pd.Categorical([1, 2]),
            "boolean": pd.array([True, None], "boolean"),
            "timestamp": pd.to_datetime([1, 2], utc=True),
            "text": pd.array(["1", "2"], "string"),
            "number": [1.5, 2],
        }
    )
    table = read_frame(frame.assign(raw=[b"a", None]), "the data")
    assert (table.declared, table.notices) == ({name: name for name in frame}, [])
    assert cells(table)["raw"] == ["a", None]
    assert "index of it ('number')" in read_frame(frame.set_index("number"), "it").notices[0]
