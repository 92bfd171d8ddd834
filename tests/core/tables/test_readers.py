"""A table gives the same model, and the same answers, however it was saved."""

import gzip
import unicodedata

import numpy as np
import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.manifest import Column, Table
from batchproof.schema import (
    TableInput,
)
from batchproof.tables.inputs import read_first_inputs
from batchproof_training import train
from tests.loans import OUTCOME, QUICK, loans


def csv(**options):
    return loans().to_csv(**{"index": False, "lineterminator": "\n"} | options)


def sheet(path):
    loans().to_excel(path, index=False, startrow=2, startcol=1)


def arrays(path):
    np.savez(path, **{name: np.array(cells.tolist()) for name, cells in loans().items()})


FORMS = {
    "semicolons and decimal commas.csv": lambda: csv(sep=";", decimal=","),
    "quoted decimal commas.csv": lambda: csv(decimal=","),
    "tabs.tsv": lambda: csv(sep="\t"),
    "pipes.txt": lambda: csv(sep="|"),
    "byte-order mark and CRLF.CSV": lambda: "\ufeff" + csv(lineterminator="\r\n"),
    "decomposed accents.csv": lambda: unicodedata.normalize("NFD", csv()),
    "spaces.csv": lambda: csv().replace(",", " , "),
    "missing markers.csv": lambda: csv(na_rep="N/A"),
    "empty rows.csv": lambda: "\n" + csv().replace("\n", "\n,,,,,,\n\n", 40),
    "empty columns.csv": lambda: csv().replace("\n", ",,\n"),
    "title.csv": lambda: "Loans, spring export\n\n" + csv(),
    "padded title.csv": lambda: "Loans,,,,,,\n" + csv(),
    "all quoted.csv": lambda: csv(quoting=1),
    "lines.jsonl": lambda: loans().to_json(orient="records", lines=True),
}
BINARY = {
    "packed.csv.gz": lambda path: path.write_bytes(gzip.compress(csv().encode())),
    "columns.parquet": lambda path: loans().to_parquet(path),
    "sheet.xlsx": sheet,
    "arrays.npz": arrays,
}


@pytest.mark.parametrize("name", [*FORMS, *BINARY])
def test_every_form_gives_the_same_model_and_answers(cli, models, tmp_path, name):
    path, clean = tmp_path / name, tmp_path / "clean.csv"
    BINARY[name](path) if name in BINARY else path.write_bytes(FORMS[name]().encode())
    clean.write_bytes(csv().encode())
    model = train(path, out=tmp_path / "m", **OUTCOME).path
    assert load(model).model_hash == load(models / "batch-exact").model_hash
    assert cli("predict", model, path).out == cli("predict", model, clean).out != ""


def test_a_file_with_no_header_takes_positions(cli, tmp_path):
    loans().to_csv(path := tmp_path / "bare.csv", index=False, header=False)
    trained = train(path, target=-1, ignore=[5], out=tmp_path / "m", **QUICK)
    assert len(cli("predict", trained.path, path).out.splitlines()) == 601
    with pytest.raises(BatchproofError, match="no header, so give a position"):
        train(path, target="outcome", out=tmp_path / "m")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"x,y\n", "a header and no rows"),
        ("a.csv", "x,y\né,1\n".encode("latin-1"), "not UTF-8 text. Save it as"),
        ("a.csv", b"x,y\n1,2\n3,4\n5,6,7\n", "row 3 (line 4): Expected 2 values, found 3"),
        ("a.csv", b'x,y\n1,2\n"3,4\n5,6\n', "line 3"),
        ("a.csv", b"x,x,y\n1,2,3\n", "two columns named 'x'"),
        ("a.csv", b'x,y\n"1,234",0\n"2,345",1\n', "decimal mark or a thousands separator"),
        ("a.csv", b"x;y\n8.200;0\n983;1\n", "'8.200' could have a decimal mark"),
        ("a.csv.gz", gzip.compress(b"x,y\n1,2\n")[:-9], "Cannot read"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.xlsx", b"x,y", "not a whole spreadsheet"),
        ("a.jsonl", b'{"y": 1}\n[1]\n', "line 2: Expected one JSON object"),
        ("a.npz", b"\x80\x04K\x01.", "Pickled objects are never loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(cli, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    result = cli("train", tmp_path / name, "--target", "y", "--out", tmp_path / "m")
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "income"),
    [
        ("income,rate\n8.200,2\n", 8.2),
        ('income,rate,note\n8.200,2,"1,2"\n', 8.2),
        ("income;rate\n8.200;2\n500;1,5\n", 8200),
        ("income;rate\n8.200;2\n500;1.5\n", 8.2),
        ("income;rate\n8.200;2\n", None),
        ("income;rate;note\n8.200;2;1,2\n500;3;none\n", None),
        ("income\trate\n8.200\t2\n500\t1,5\n", None),
    ],
)
def test_a_number_is_refused_rather_than_read_two_ways(tmp_path, text, income):
    table = Table((Column("income", "number"), Column("rate", "number")), "y", (), ())
    (path := tmp_path / "rows.csv").write_text(text)
    if income is None:
        with pytest.raises(BatchproofError, match=r"row 1 .* 'income': '8.200' could have"):
            read_first_inputs(path, TableInput.trained(table), 1)
    else:
        assert read_first_inputs(path, TableInput.trained(table), 1)["features"][
            0, 0
        ] == np.float32(income)
