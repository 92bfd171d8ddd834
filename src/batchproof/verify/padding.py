"""Trials for an open length: each row alone, against the same row padded or among other lengths."""

from collections.abc import Iterator, Sequence

import numpy as np

from batchproof.tensors import (
    Array,
    OpenAxes,
    Tensors,
    count_rows,
    join,
    pad,
    ragged,
    row_lengths,
    split,
    take,
)
from batchproof.verify.trials import Setting, Trial, compare

OWN_PADDING = "To this model a row with zeros added is another row, so none were added."

# These rows run singly, and some at the longest length.
_ROWS, _LONGEST_ROWS = 16, 2


def rectangular(inputs: Tensors, axes: OpenAxes) -> Tensors:
    """Rows at one length, which is all that a file or a request takes."""
    return pad(inputs, axes, int(row_lengths(inputs, axes).max())) if axes else inputs


def padding_trials(
    setting: Setting, inputs: Tensors, axes: OpenAxes, longest: int
) -> Iterator[Trial]:
    """Rows followed by zeros. Of an output that grows with them, the row's own part is compared."""
    rows = list(split(take(inputs, slice(_ROWS)), 1))
    sizes = row_lengths(inputs, axes)[:_ROWS]
    alone = setting.run([rectangular(row, axes) for row in rows])
    plans = [
        ("one zero after each row", sizes + 1),
        ("twice the length", 2 * sizes),
        (f"padded to {longest}", np.full(min(len(rows), _LONGEST_ROWS), longest)),
    ]
    for detail, wanted in plans:
        widths = np.maximum(wanted.clip(max=longest), sizes[: len(wanted)]).tolist()
        padded = setting.run([pad(rows[i], axes, width) for i, width in enumerate(widths)])
        own = [
            {
                name: ragged([_front(array[0], like[name][0].shape)])
                for name, array in outputs.items()
            }
            for outputs, like in zip(padded, alone, strict=False)
        ]
        yield compare(
            "padding", f"{detail}; {setting.name}", by_row(alone[: len(own)]), by_row(own)
        )


def company_trial(alone: Setting, inputs: Tensors, axes: OpenAxes, together: Tensors) -> Trial:
    """`together` holds the outputs of rows that were sent at once, for the model to pad."""
    outputs = alone.run([rectangular(row, axes) for row in split(inputs, 1)])
    detail = f"alone against {count_rows(inputs)} rows of mixed lengths"
    return compare("padding", detail, by_row(outputs), together)


def by_row(parts: Sequence[Tensors]) -> Tensors:
    """Outputs of any shapes, as ragged rows."""
    return join([{name: ragged(map(np.asarray, a)) for name, a in part.items()} for part in parts])


def _front(row: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(row[tuple(map(slice, shape[: row.ndim]))])
