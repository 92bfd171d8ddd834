"""Printing for people. Names come from users' files, so control characters are shown escaped."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO


def say(*lines: str) -> None:
    _write(lines, sys.stdout)


def warn(*lines: str) -> None:
    _write(lines, sys.stderr)


@contextmanager
def stages(patience: float = 3.0) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints a stage and when it began. A quick job prints nothing.

    The lines are held back until `patience` seconds have passed.
    """
    began, lock, held = time.monotonic(), threading.Lock(), list[str]()
    slow = False

    def begin(stage: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        line = f"[{minutes}:{seconds:02}] {stage}"
        with lock:
            if slow:
                warn(line)
            else:
                held.append(line)

    def release() -> None:
        nonlocal slow
        with lock:
            slow = True
            warn(*held)

    timer = threading.Timer(patience, release)
    timer.start()
    try:
        yield begin
    finally:
        timer.cancel()
        timer.join()


def _write(lines: Sequence[str], stream: TextIO) -> None:
    """A letter that the stream's encoding lacks is escaped too."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    for line in map(printable, lines):
        print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines whose cells line up."""
    widths = [min(40, max(map(len, column))) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
