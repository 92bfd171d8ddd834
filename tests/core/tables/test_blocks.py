"""Arrow's way through a file gives what the cell-by-cell way gives."""

import csv
import io
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from batchproof import BatchproofError
from batchproof.bundle.manifest import Column, Table
from batchproof.errors import InputError
from batchproof.schema import (
    TableInput,
)
from batchproof.schema.values import PLAIN, Notation
from batchproof.tables import delimited, header
from batchproof.tables.arrow import ArrowCells
from batchproof.tables.chunk import concatenate
from batchproof.tables.readers import read_table
from batchproof.tables.writers import csv_lines, escape_formula

TEXTS = [
    *("1", "-0", "+2", "007", "1.", ".5", "1e3", "0.1", "8.200", "1,234", "1,5", "1.234,5"),
    *("", " 3 ", "NA", "nan", "nan(1)", "inf", "1e39", "1e999", "7%", "$5", "0x10", "1_0", "a"),
    "16777217.000000001",
]


def encoded(cells, column, notation):
    schema = TableInput.trained(Table((column,), "y", (), ()))
    try:
        return schema.encode_columns({"x": cells}, notation)["features"].tobytes()
    except InputError as error:
        return error.problem, error.row


@pytest.mark.parametrize("notation", [PLAIN, Notation(",", ","), Notation(None, None)])
@pytest.mark.parametrize("column", [Column("x", "number"), Column("x", "category", ("1", "A"))])
def test_a_column_has_the_bits_or_the_error_of_its_cells(column, notation):
    cases = [["2", text, other, text] for text in TEXTS for other in ("4.5", "?", None)]
    cases += [[1, None, 2**53 + 1], [0.1, None, np.nan], [1.0, np.inf], [True, None], [None]]
    for cells in cases:
        whole = ArrowCells(pa.array(cells))
        assert encoded(whole, column, notation) == encoded(cells, column, notation), cells


def test_blocks_read_as_pythons_reader_does(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_SAMPLE_ROWS", 5)
    monkeypatch.setattr(delimited, "BLOCK", 40)
    rng = random.Random(0)
    odd = ["", " a", '"a,b"', '" a"', ' "a"', '"a\nb"', '"a""b"', 'a"b', "é ", '""', "\ufeffa"]
    lines = ["x,y,z\n", *["1,2,3\n"] * 5]
    for _ in range(600):
        cells = [rng.choice(odd) if rng.random() < 0.15 else "7" for _ in range(3)]
        lines.append(",".join(cells) + rng.choice(["\n"] * 20 + ["\r\n", "\r", "\n\n", "\n,,\n"]))
    (path := tmp_path / "a.csv").write_bytes("".join(lines).encode())
    reader = csv.reader(io.StringIO("".join(lines), newline=""), skipinitialspace=True)
    expected = [(reader.line_num - "".join(r).count("\n"), *r) for r in reader if any(r)][1:]
    chunks = list(read_table(path))
    assert {type(chunk.columns["x"]) for chunk in chunks} >= {tuple, ArrowCells}
    table = concatenate(chunks)
    assert list(zip(table.lines, *table.columns.values(), strict=True)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [("1,2,3", r"row 1201 \(line 1202\): Expected 2"), ('"1"2,3', "line 1202: .* stray quote")],
)
def test_a_fault_far_down_is_named(tmp_path, line, message):
    (path := tmp_path / "a.csv").write_text("x,y\n" + "1,2\n" * 1200 + f"{line}\n1,2\n")
    with pytest.raises(BatchproofError, match=message):
        list(read_table(path))


def test_lines_are_spelled_as_pythons_writer_spells_them():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=2000) * 10.0 ** rng.integers(-30, 30, 2000)
    numbers = np.append(numbers.astype(np.float32), [0, -0.0, 1, 1e-4, 1e-9, 1e9, np.nan, np.inf])
    texts = ["a", None, "", "a,b", 'a"b', "a\nb", "=1", " @a", "-2.5", "\ta", "é"] * 200
    texts = texts[: len(numbers)]
    expected = io.StringIO()
    rows = zip(
        numbers.tolist(), map(escape_formula, texts), map(escape_formula, texts), strict=True
    )
    csv.writer(expected).writerows(rows)
    lines = csv_lines([numbers, ArrowCells(pa.array(texts)), texts], ",")
    assert bytes(lines).decode() == expected.getvalue()


def test_the_service_and_verify_start_without_arrow():
    modules = "batchproof_service.process.server, batchproof.trials, batchproof.model"
    check = f"import sys, {modules}; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
