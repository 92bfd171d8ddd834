"""Printing for people. Names come from users' files, so control characters are shown escaped."""

import sys
from collections.abc import Sequence


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def warn(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines whose cells line up."""
    widths = [min(40, max(map(len, column))) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
