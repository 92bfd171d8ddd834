"""Rows of different lengths as rectangular runs.

A run's width is the length that it is padded to, and its places are its rows times its width.
"""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from batchproof.bundle.manifest import Length, Manifest
from batchproof.errors import InputError
from batchproof.runtime.parallel import ParallelRuns
from batchproof.tensors import Array, Tensors, count_rows, cut, join, pad, row_lengths, take

Run = Callable[[Tensors], Tensors]

_NARROWEST = 8
# A run may always hold this many places of padding, and otherwise a quarter of its size.
_FREE_PADDING = 16
# A GPU's run has this many times the places of the processor's, up to a limit.
_CARD_FACTOR, _MOST_PLACES = 16, 2**14


def for_a_card(manifest: Manifest) -> Manifest:
    """Export sizes a run for a processor's cache. A GPU would launch its kernels and then idle."""
    if (length := manifest.length) is None:
        return manifest
    places = min(length.run_places * _CARD_FACTOR, _MOST_PLACES)
    return replace(manifest, length=replace(length, run_places=max(places, length.run_places)))


def fixed_width(size: int, length: Length) -> int:
    """The width for a row where shapes are fixed: a power of two, or the longest length."""
    if not length.padding:
        return size
    return min(max(_NARROWEST, 1 << (size - 1).bit_length()), length.longest)


def fixed_widths(length: Length) -> list[int]:
    powers = (2**power for power in range(length.longest.bit_length() + 1))
    return sorted({fixed_width(max(size, length.shortest), length) for size in powers})


def rows_at(width: int, length: Length, run_rows: int) -> int:
    """How many rows a run of this width holds."""
    return max(1, min(run_rows, length.run_places // width))


def plan_runs(
    sizes: Array, length: Length, run_rows: int, *, fixed: bool
) -> Iterator[tuple[list[int], int]]:
    """The rows and the width of each run. If `fixed`, a row's own size decides its width."""
    rows: list[int] = []
    width = filled = 0
    for row in np.argsort(sizes, kind="stable").tolist():
        size = int(sizes[row])
        needed = fixed_width(size, length) if fixed else size
        places = needed * (len(rows) + 1)
        little_padding = places - filled - size <= max(_FREE_PADDING, places // 4)
        fits = needed == width or (length.padding and not fixed and little_padding)
        has_room = len(rows) < rows_at(needed, length, run_rows)
        if rows and not (fits and has_room):
            yield rows, width
            rows, filled = [], 0
        rows.append(row)
        width, filled = needed, filled + size
    if rows:
        yield rows, width


def run_ragged(
    run: Run,
    manifest: Manifest,
    inputs: Tensors,
    run_rows: int,
    parallel: ParallelRuns | None = None,
    *,
    fixed: bool,
) -> Tensors:
    length, sizes = manifest.length, row_lengths(inputs, manifest.open_inputs)
    assert length is not None
    if sizes.min() < length.shortest or sizes.max() > length.longest:
        raise InputError(f"A row's length is from {length.shortest} to {length.longest}.")
    runs = list(plan_runs(sizes, length, run_rows, fixed=fixed))

    def make(planned: tuple[list[int], int]) -> Tensors:
        rows, width = planned
        return run_at(run, manifest, take(inputs, rows), width)

    outputs = join((parallel or ParallelRuns(1)).map(make, runs))
    return take(outputs, np.argsort([row for rows, _ in runs for row in rows]))


def run_at(run: Run, manifest: Manifest, inputs: Tensors, width: int) -> Tensors:
    """One run, with its rows padded to `width` and its outputs cut back."""
    assert manifest.length is not None
    outputs = run(pad(inputs, manifest.open_inputs, width))
    # With no padding there is nothing to cut, and an output's open size need not be the length.
    sizes = row_lengths(inputs, manifest.open_inputs) if manifest.length.padding else None
    return cut(outputs, manifest.open_outputs, sizes)


def filled_run(manifest: Manifest, width: int, rows: int) -> Tensors:
    """The probe's inputs, repeated to fill a run of this shape."""
    probe, _ = manifest.probe_rows()
    for name, (axis,) in manifest.open_inputs.items():
        probe[name] = np.stack(list(probe[name])).take(np.arange(width), axis + 1, mode="wrap")
    return take(probe, np.arange(rows) % count_rows(probe))
