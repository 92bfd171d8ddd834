"""Errors whose message is a sentence for the user."""


class BatchproofError(Exception):
    """Something the user can put right. The message gives the cause and, if known, the fix."""


class InputError(BatchproofError, ValueError):
    """Rows that cannot be scored. `row` is the position of the bad one, counted from zero."""

    def __init__(self, problem: str, row: int | None = None, column: str | None = None) -> None:
        super().__init__(problem, row, column)
        self.problem = problem
        self.row = row
        self.column = column

    def __str__(self) -> str:
        place = [] if self.row is None else [f"row {self.row}"]
        if self.column is not None:
            place.append(f"column {self.column!r}")
        return f"In {', '.join(place)}: {self.problem}" if place else self.problem

    def shifted(self, rows: int) -> "InputError":
        """The same error, for rows that start at position `rows` of something larger."""
        return InputError(self.problem, None if self.row is None else self.row + rows, self.column)


class ParityError(BatchproofError):
    """An exported model does not give its original's answers, or not the same bits each time.

    Its arguments are the lines of its message.
    """

    def __str__(self) -> str:
        return "\n".join(self.args)


class DeviceError(BatchproofError):
    """The device cannot run models, whatever the rows."""


def brief(value: object, limit: int = 40) -> str:
    """A user's value, quoted and cut short enough for a message."""
    # numpy's scalars, whose repr names their type, are shown as Python's are.
    if isinstance(value, str):
        text = repr(str(value))
    else:
        text = str(value) if hasattr(value, "dtype") else repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def counted(count: int, one: str, many: str = "") -> str:
    """A count and its noun: 1 row, 2,000 rows."""
    plural = many or f"{one}s"
    return f"{count:,} {one if count == 1 else plural}"


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to end a sentence of ours with."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:300].rstrip(". ")
