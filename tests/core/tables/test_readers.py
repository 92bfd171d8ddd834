"""A table gives the same model, and the same answers, however it was saved."""

import gzip
import unicodedata

import numpy as np
import pytest

from batchproof import BatchproofError, load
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
        ("a.csv", b'x,y\n"1,234",0\n"2,345",1\n', "decimal comma or a thousands separator"),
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
