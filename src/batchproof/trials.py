"""Send the same rows in different batches and paddings, and compare the bytes that come back."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import msgspec
import numpy as np

from batchproof.bundle.manifest import Length, Manifest, TensorSpec
from batchproof.errors import BatchproofError
from batchproof.runtime.engine import Engine
from batchproof.schema import Schema, schema_for
from batchproof.tables.inputs import read_first_inputs
from batchproof.tensors import (
    Array,
    OpenAxes,
    Tensors,
    changed_rows,
    count_rows,
    is_ragged,
    join,
    pad,
    ragged,
    row_lengths,
    split,
    take,
)

# The most severe first.
Cause = Literal["randomness", "row mixing", "padding", "rounding"]
Batches = list[Array]  # each batch lists the rows in it

# Relative to the outputs' RMS. float32 rounding stays far below this, and row mixing far above.
_ROUNDING = 1e-3

OWN_PADDING = "To this model a row with zeros added is another row, so none were added."

# How many rows the padding trials run, and how many of them at the longest length.
_PADDED_ROWS, _LONGEST_ROWS = 16, 2
_TYPICAL_LENGTH = 32
# For the trials that export runs.
_QUICK_ROWS, _QUICK_LENGTH = 4, 64


@dataclass(frozen=True)
class Setting:
    """One way to run a model: it takes batches, and returns the outputs of each."""

    name: str
    run: Callable[[list[Tensors]], list[Tensors]]


@dataclass(frozen=True)
class Plan:
    """Two ways of sending rows that should give the same bits. `rows` are the ones compared."""

    varied: str
    detail: str
    sides: tuple[tuple[Setting, Batches], tuple[Setting, Batches]]
    rows: Array


class Trial(msgspec.Struct, frozen=True):
    varied: str
    detail: str
    rows: int
    changed: int
    largest_change: float
    relative_change: float
    cause: Cause | None


class Report(msgspec.Struct, frozen=True):
    subject: str
    same: bool
    cause: Cause | None
    first_node: str | None
    trials: list[Trial]
    notes: list[str]


@dataclass(frozen=True)
class Difference:
    """A trial that changed some bits, and a row in which it did."""

    cause: Cause
    plan: Plan
    row: int


def run_trials(
    settings: Sequence[Setting],
    inputs: Tensors,
    *,
    fixed_batch: int | None = None,
    varies: str = "threads",
) -> tuple[list[Trial], Difference | None]:
    """Every trial under every setting, and the most severe difference.

    A fixed batch size is the only size that is sent.
    """
    done: dict[tuple[str, tuple[bytes, ...]], Tensors] = {}

    def outputs(setting: Setting, batches: Batches, rows: Array, *, again: bool) -> Tensors:
        key = setting.name, tuple(batch.tobytes() for batch in batches)
        if again or key not in done:
            done[key] = join(setting.run([take(inputs, batch) for batch in batches]))
        order = np.concatenate(batches)
        return take(done[key], np.array([np.argmax(order == row) for row in rows]))

    trials: list[Trial] = []
    differences: list[Difference] = []
    for plan in _plans(settings, count_rows(inputs), fixed_batch, varies):
        first = outputs(*plan.sides[0], plan.rows, again=False)
        second = outputs(*plan.sides[1], plan.rows, again=plan.varied == "nothing")
        trial = _trial(plan.varied, plan.detail, first, second)
        if trial.cause and differences and differences[0].cause == "randomness":
            trial = msgspec.structs.replace(trial, cause="randomness")
        trials.append(trial)
        if trial.cause:
            row = plan.rows[changed_rows(first, second).argmax()]
            differences.append(Difference(trial.cause, plan, int(row)))
    return trials, min(differences, key=lambda found: _severity(found.cause), default=None)


def _trial(varied: str, detail: str, first: Tensors, second: Tensors) -> Trial:
    changed = changed_rows(first, second)
    largest, relative = _largest_change(first, second)
    cause = _cause(varied, relative) if changed.any() else None
    return Trial(varied, detail, len(changed), int(changed.sum()), largest, relative, cause)


def conclude(subject: str, trials: list[Trial], node: str | None, notes: list[str]) -> Report:
    cause = min((trial.cause for trial in trials if trial.cause), key=_severity, default=None)
    return Report(subject, cause is None, cause, node, trials, notes)


def _severity(cause: Cause) -> int:
    return get_args(Cause).index(cause)


def _plans(
    settings: Sequence[Setting], count: int, fixed_batch: int | None, varies: str
) -> Iterator[Plan]:
    size = fixed_batch or count
    rows = np.arange(count - count % size)
    together = _batches(rows, size)
    # What is varied, how, the batches to set against `together`, and the rows to compare.
    variations = [("nothing", "the same batch twice", together, rows)]
    if size > 1:
        # Even places keep their row. Size and place stay the same, so rounding does too.
        kept = rows[rows % size % 2 == 0]
        replaced = [np.where(np.arange(size) % 2, batch[0], batch) for batch in together]
        variations.append(("neighbours", "every other row replaced", replaced, kept))
        moved = [np.roll(batch, 1) for batch in together]
        variations.append(("position", "each row one place later", moved, rows))
    for small in (1, 3, 17):
        if fixed_batch is None and small < count:
            detail = f"batches of {small} against {count}"
            variations.append(("size", detail, _batches(rows, small), rows))

    for setting in settings:
        for varied, detail, batches, compared in variations:
            sides = (setting, together), (setting, batches)
            yield Plan(varied, f"{detail}; {setting.name}", sides, compared)
    smallest = _batches(rows, fixed_batch or 1)
    for setting in settings[1:]:
        sides = (settings[0], smallest), (setting, smallest)
        yield Plan(varies, f"{setting.name} against {settings[0].name}", sides, rows)


def _batches(rows: Array, size: int) -> Batches:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _largest_change(first: Tensors, second: Tensors) -> tuple[float, float]:
    """The largest change in a float output, as it is and relative to that output's RMS."""
    first, second = _flattened(first, second), _flattened(second, first)
    floats = [name for name, array in first.items() if array.dtype.kind == "f"]
    largest = relative = 0.0
    for name in floats or first:
        ours = np.nan_to_num(first[name].astype(np.float32)).astype(np.float64)
        theirs = np.nan_to_num(second[name].astype(np.float32))
        change = float(np.abs(ours - theirs).max(initial=0))
        rms = float(np.sqrt(np.mean(ours**2))) or 1.0
        largest, relative = max(largest, change), max(relative, change / rms)
    return largest, relative


def _flattened(ours: Tensors, theirs: Tensors) -> Tensors:
    """Our ragged outputs as flat ones, over the values that both sides have."""
    flat = dict(ours)
    for name, array in ours.items():
        if is_ragged(array):
            pairs = zip(array, theirs[name], strict=True)
            flat[name] = np.concatenate([row.ravel()[: other.size] for row, other in pairs])
    return flat


def _cause(varied: str, relative: float) -> Cause:
    if varied == "nothing":
        return "randomness"
    if varied == "padding":
        return "padding"
    return "row mixing" if varied == "neighbours" or relative > _ROUNDING else "rounding"


def rectangular(inputs: Tensors, axes: OpenAxes) -> Tensors:
    """Rows at one length, which is all that a file or a request takes."""
    return pad(inputs, axes, int(row_lengths(inputs, axes).max())) if axes else inputs


def padding_trials(
    setting: Setting, inputs: Tensors, axes: OpenAxes, longest: int
) -> Iterator[Trial]:
    """Rows followed by zeros. Of an output that grows with them, the row's own part is compared."""
    rows = list(split(take(inputs, slice(_PADDED_ROWS)), 1))
    lengths = row_lengths(inputs, axes)[:_PADDED_ROWS]
    alone = setting.run([rectangular(row, axes) for row in rows])
    paddings = [
        ("one zero after each row", lengths + 1),
        ("twice the length", 2 * lengths),
        (f"padded to {longest}", np.full(min(len(rows), _LONGEST_ROWS), longest)),
    ]
    for detail, wanted in paddings:
        count = len(wanted)
        widths = np.maximum(wanted.clip(max=longest), lengths[:count]).tolist()
        padded = setting.run([pad(rows[i], axes, widths[i]) for i in range(count)])
        own_parts = [_cut_like(padded[i], alone[i]) for i in range(count)]
        unpadded = as_ragged(alone[:count])
        yield _trial("padding", f"{detail}; {setting.name}", unpadded, as_ragged(own_parts))


def _cut_like(outputs: Tensors, like: Tensors) -> Tensors:
    """One row's outputs, each cut to the shape that it has in `like`."""
    cut = {}
    for name, (row,) in outputs.items():
        shape = like[name][0].shape[: row.ndim]
        cut[name] = ragged([np.asarray(row[tuple(map(slice, shape))])])
    return cut


def mixed_lengths_trial(
    alone: Setting, inputs: Tensors, axes: OpenAxes, together: Tensors
) -> Trial:
    """`together` holds the outputs of rows that were sent at once, for the model to pad."""
    outputs = alone.run([rectangular(row, axes) for row in split(inputs, 1)])
    detail = f"alone against {count_rows(inputs)} rows of mixed lengths"
    return _trial("padding", detail, as_ragged(outputs), together)


def as_ragged(parts: Sequence[Tensors]) -> Tensors:
    """Outputs of any shapes, as ragged rows."""
    return join([{name: ragged(map(np.asarray, a)) for name, a in part.items()} for part in parts])


def trial_count(specs: Sequence[TensorSpec]) -> int:
    """64 rows, or as few as 4 when rows are as large as images."""
    return max(4, min(64, 2**19 // sum(spec.at(_TYPICAL_LENGTH).size for spec in specs)))


def assumed_length(longest: int | None) -> Length:
    """For a model that does not say: not very short rows, which a window might not fit."""
    longest = longest or 2 * _TYPICAL_LENGTH
    return Length(max(1, min(longest // 2, 16)), longest, padding=True, masks=(), run_places=1)


def trial_rows(data: Path | None, schema: Schema, count: int) -> Tensors:
    inputs = schema.generate(count, 1) if data is None else read_first_inputs(data, schema, count)
    if count_rows(inputs) < 2:
        raise BatchproofError(f"{data} has one row, and a batch needs at least two.")
    return inputs


def quick_trials(engine: Engine) -> list[Trial]:
    """What export asks of a bundle before it is published: every kind of trial, on a few rows."""
    manifest = engine.bundle.manifest
    schema = schema_for(manifest.inputs, manifest.table, manifest.length)
    if manifest.length:
        rows = trial_rows(None, schema, _QUICK_ROWS)
    else:  # The model answers these, which it need not do for any others that are made up.
        rows = take(manifest.probe_rows()[0], slice(2 * _QUICK_ROWS))
    setting = one_at_a_time(f"{engine.threads} threads", engine.run)
    return bundle_trials(engine, [setting], rows, longest=_QUICK_LENGTH)


def bundle_trials(
    engine: Engine, settings: list[Setting], inputs: Tensors, longest: int = sys.maxsize
) -> list[Trial]:
    manifest, axes = engine.bundle.manifest, engine.bundle.manifest.open_inputs
    trials, _ = run_trials(settings, inputs)
    if length := manifest.length:
        together = as_ragged([engine.run(inputs)])
        trials.append(mixed_lengths_trial(settings[-1], inputs, axes, together))
        if can_be_padded(manifest):
            trials += padding_trials(settings[-1], inputs, axes, min(length.longest, longest))
    return trials


def can_be_padded(manifest: Manifest) -> bool:
    return bool(manifest.length and manifest.length.padding and manifest.arithmetic == "exact")


def one_at_a_time(name: str, run: Callable[[Tensors], Tensors]) -> Setting:
    return Setting(name, lambda batches: [run(batch) for batch in batches])
