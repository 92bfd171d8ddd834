"""Which given name means which column, and what to call columns that have no names."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import InputError, brief
from batchproof.schema.values import name_key

BY_POSITION = (
    "The model has no column names, so the columns are read by position, whatever their names. "
    "To match them by name, export it with --columns or --calibrate."
)


def position_names(specs: Sequence[TensorSpec]) -> list[str]:
    """A name for each value of a row: its input's, with its place if the input has several."""
    return [
        spec.name if spec.size == 1 else f"{spec.name}[{place}]"
        for spec in specs
        for place in range(spec.size)
    ]


def match_names(wanted: Sequence[str], given: Iterable[Any]) -> list[Any]:
    """For each wanted column, the given name that means it."""
    exact = set(given)
    taken = exact.intersection(wanted)  # If the model has both `x` and `X`, one is not the other.
    by_key = {name_key(name): name for name in given if name not in taken}
    found = [name if name in exact else by_key.get(name_key(name)) for name in wanted]
    if None in found:
        # skl2onnx names the input for the column `capital-gain` `capital_gain`.
        spare = by_key.keys() - set(map(name_key, wanted))
        plain = {name_key(re.sub(r"[^\w+]", "_", key)): by_key[key] for key in sorted(spare)}
        found = [
            plain.get(name_key(name)) if match is None else match
            for name, match in zip(wanted, found, strict=True)
        ]
    absent = [name for name, match in zip(wanted, found, strict=True) if match is None]
    if absent:
        unused = [str(name)[:100] for name in exact - set(found)][:200]
        close = get_close_matches(absent[0], unused, n=1)
        hint = f" Is it {brief(close[0])}?" if close else ""
        others = ""
        if len(absent) > 1:
            others = f", and {len(absent) - 1} more of the model's columns are too"
        raise InputError(f"This column is absent{others}.{hint}", None, absent[0])
    return found
