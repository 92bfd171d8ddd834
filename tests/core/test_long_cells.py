"""Long cells and names cost time in proportion to their length."""

import unicodedata

from batchproof.bundle.folder import open_bundle
from batchproof.schema.values import LONGEST_CELL, tidy

ABOVE, BELOW = "\N{COMBINING ACUTE ACCENT}", "\N{COMBINING GRAVE ACCENT BELOW}"


def test_a_long_run_of_marks_is_never_sorted_whole():
    run = ABOVE * 64 + BELOW * 64
    assert tidy(run) == run != unicodedata.normalize("NFC", run)


def test_ordinary_text_is_normalised_whole():
    text = f"e{ABOVE}{BELOW}  \N{ROCKET}" * 40 + "\N{ROCKET}" * 40 + f"a{ABOVE}"
    assert tidy(text) == " ".join(unicodedata.normalize("NFC", text).split())


def test_a_file_with_a_cell_over_the_limit_is_refused(cli, ready, tmp_path):
    names = [column.name for column in open_bundle(ready).manifest.table.columns]
    rows = [names, ["1"] * 30, ["x" * (LONGEST_CELL + 1)] + ["1"] * 29]
    (tmp_path / "rows.csv").write_text("\n".join(map(",".join, rows)))
    result = cli("predict", ready, tmp_path / "rows.csv")
    assert (result.status, "over the limit of 10,000" in result.err) == (2, True)
