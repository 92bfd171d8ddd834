"""Files that could be misread with no sign: each is read rightly, or refused with its cause."""

import os
import subprocess
import sys

import numpy as np
import pytest

from batchproof import BatchproofError
from batchproof.errors import brief
from batchproof.tables.chunk import concatenate
from batchproof.tables.readers import read_table
from batchproof_training import train


def read(path, text, expect=(), **options):
    path.write_text(text, encoding="utf-8")
    table = concatenate(read_table(path, expect, **options))
    return {name: list(cells) for name, cells in table.columns.items()}


@pytest.mark.parametrize("verbatim", [False, True])
@pytest.mark.parametrize("above", [0, 1200])
@pytest.mark.parametrize("separator", "\t,;|")
def test_stray_quotes_do_not_join_rows(tmp_path, separator, above, verbatim):
    text = "id size note\n" + "1 2 a\n" * above + '1 4 "torn\n2 7 was_12"\n3 5 fine\n'
    with pytest.raises(BatchproofError, match=f"line {above + 2}: A quote .* line {above + 3},"):
        read(tmp_path / "a.csv", text.replace(" ", separator), verbatim=verbatim)


def test_an_empty_line_does_not_hide_stray_quotes(tmp_path):
    with pytest.raises(BatchproofError, match="line 2: A quote"):
        read(tmp_path / "a.tsv", 'id\tnote\n1\t"torn\n\n2\twas 12"\n')


@pytest.mark.parametrize("note", ["Flat 2\n12, 14, High St", "one\ntwo", "a\nb,c,d"])
def test_a_real_cell_of_several_lines_is_kept(tmp_path, note):
    assert read(tmp_path / "a.csv", f'id,size,note\n1,4,"{note}"\n2,5,a\n')["note"] == [note, "a"]


@pytest.mark.parametrize("expect", [(), ["y"]])
@pytest.mark.parametrize("separator", [" ", ",", ", ", "|", "\t"])
def test_lists_in_cells_do_not_set_the_separator(tmp_path, separator, expect):
    text = "age tags y\n" + "33 [2;1;3] no\n" * 60
    table = read(tmp_path / "a.txt", text.replace(" ", separator), expect)
    assert (list(table), table["tags"][0]) == (["age", "tags", "y"], "[2;1;3]")


def test_spaces_in_a_title_and_in_cells_do_not_set_the_separator(tmp_path):
    text = "Loan data\nfirst name;y\n" + "Ann Lee;1\n" * 3
    assert list(read(tmp_path / "a.csv", text, ["y"])) == ["first name", "y"]


@pytest.mark.parametrize("hidden", ["\0", "\N{ZERO WIDTH SPACE}", "\x1a"])
def test_an_invisible_character_makes_no_class(tmp_path, hidden):
    (path := tmp_path / "a.csv").write_text(f"x,y\n1,no\n2,yes\n3,no{hidden}\n", encoding="utf-8")
    with pytest.raises(BatchproofError, match=r"\(line 4\), column 'y'.* from the class 'no'"):
        train(path, out=tmp_path / "m")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        pytest.param(f"1,2,3,north,0,{'x' * 200_000}", "Scored", id="not read"),
        pytest.param(f"1,{'x' * 200_000},3,north,0,a", "limit of 10,000", id="word"),
        pytest.param(f"1,1.{'0' * 20_000},3,north,0,a", "limit of 10,000", id="number"),
        pytest.param(f"1,1{' ' * 20_000},3,north,0,a", "limit of 10,000", id="padded"),
        pytest.param(f"1,1.{'0' * 500},3,north,0,a", "is not a number", id="many digits"),
        pytest.param(f"1,2,3,{'x' * 20_000},0,a", "limit of 10,000", id="category"),
    ],
)
def test_a_long_cell_is_judged_alike_in_any_place(cli, models, tmp_path, row, message):
    for place in (0, 30, 1050, 1100):  # Python reads the first 1,000 rows, and Arrow the rest.
        rows = ["1,2,3,north,0,a"] * 1100
        rows.insert(place, row)
        text = "\n".join(["income,age,rate,région,children,note", *rows])
        (path := tmp_path / "a.csv").write_text(text, encoding="utf-8")
        assert message in cli("predict", models / "loss", path).err


def test_accents_work_in_an_ascii_locale(tmp_path):
    (data := tmp_path / "données.csv").write_text("âge,état\n" + "1,reçu\n2,non\n" * 9, "utf-8")
    script = (
        "import sys; from batchproof.cli import main; _, data, out, target = sys.argv\n"
        "sys.exit(main(['train', data, '--target', target, '--out', out, '--hidden', '4'])"
        " or main(['inspect', out]) or main(['predict', out, data]))"
    )
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, data, tmp_path / "crédit", "état"]
    out = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout.decode()
    assert r"\xe2ge" in out
    assert "probability_reçu" in out


def test_numpy_values_are_shown_plainly():
    values = [np.float64("inf"), np.float32(0.1), np.int8(3), np.str_("a"), np.True_]
    assert list(map(brief, values)) == ["inf", "0.1", "3", "'a'", "True"]
