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
from batchproof.schema import (
    Schema,
    schema_for,
)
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

# The gravest first.
Cause = Literal["randomness", "row mixing", "padding", "rounding"]
Batches = list[Array]  # each batch lists the rows in it

# Relative to the outputs' RMS. float32 rounding stays far below this, and row mixing far above.
_ROUNDING = 1e-3

OWN_PADDING = "To this model a row with zeros added is another row, so none were added."

# These rows run singly, and some at the longest length.
_ROWS, _LONGEST_ROWS = 16, 2

_TYPICAL_LENGTH = 32


@dataclass(frozen=True)
class Setting:
    """One way to run a model: it takes batches, and returns the outputs of each."""

    name: str
    run: Callable[[list[Tensors]], list[Tensors]]


@dataclass(frozen=True)
class Comparison:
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
    """The gravest trial, and a row that changed in it."""

    cause: Cause
    plan: Comparison
    row: int


def run_trials(
    settings: Sequence[Setting],
    inputs: Tensors,
    *,
    fixed_batch: int | None = None,
    varies: str = "threads",
) -> tuple[list[Trial], Difference | None]:
    """Every trial under every setting. A fixed batch size is the only size that is sent."""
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
        trial = compare(plan.varied, plan.detail, first, second)
        if trial.cause and differences and differences[0].cause == "randomness":
            trial = msgspec.structs.replace(trial, cause="randomness")
        trials.append(trial)
        if trial.cause:
            row = plan.rows[changed_rows(first, second).argmax()]
            differences.append(Difference(trial.cause, plan, int(row)))
    return trials, min(differences, key=lambda found: _gravity(found.cause), default=None)


def compare(varied: str, detail: str, first: Tensors, second: Tensors) -> Trial:
    changed = changed_rows(first, second)
    largest, relative = _change(first, second)
    cause = _cause(varied, relative) if changed.any() else None
    return Trial(varied, detail, len(changed), int(changed.sum()), largest, relative, cause)


def conclude(subject: str, trials: list[Trial], node: str | None, notes: list[str]) -> Report:
    cause = min((trial.cause for trial in trials if trial.cause), key=_gravity, default=None)
    return Report(subject, cause is None, cause, node, trials, notes)


def _gravity(cause: Cause) -> int:
    return get_args(Cause).index(cause)


def _plans(
    settings: Sequence[Setting], count: int, fixed_batch: int | None, varies: str
) -> Iterator[Comparison]:
    def cut(rows: Array, size: int) -> Batches:
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    size = fixed_batch or count
    rows = np.arange(count - count % size)
    together = cut(rows, size)
    for setting in settings:

        def plan(
            varied: str, detail: str, other: Batches, seen: Array, s: Setting = setting
        ) -> Comparison:
            return Comparison(varied, f"{detail}; {s.name}", ((s, together), (s, other)), seen)

        yield plan("nothing", "the same batch twice", together, rows)
        if size > 1:
            # Even places keep their row. Size and place stay the same, so rounding does too.
            kept = rows[rows % size % 2 == 0]
            swapped = [np.where(np.arange(size) % 2, batch[0], batch) for batch in together]
            yield plan("neighbours", "every other row replaced", swapped, kept)
            moved = [np.roll(batch, 1) for batch in together]
            yield plan("position", "each row one place later", moved, rows)
        for small in (1, 3, 17):
            if fixed_batch is None and small < count:
                yield plan("size", f"batches of {small} against {count}", cut(rows, small), rows)
    for setting in settings[1:]:
        batches = cut(rows, fixed_batch or 1)
        sides = (settings[0], batches), (setting, batches)
        yield Comparison(varies, f"{setting.name} against {settings[0].name}", sides, rows)


def _change(first: Tensors, second: Tensors) -> tuple[float, float]:
    """The largest change in a float output, as it is and relative to that output's RMS."""
    first, second = _values(first, second), _values(second, first)
    floats = [name for name, array in first.items() if array.dtype.kind == "f"]
    largest = relative = 0.0
    for name in floats or first:
        ours, theirs = (np.nan_to_num(side[name].astype(np.float32)) for side in (first, second))
        wide = ours.astype(np.float64)
        change = float(np.abs(wide - theirs).max(initial=0))
        rms = float(np.sqrt(np.mean(wide**2))) or 1.0
        largest, relative = max(largest, change), max(relative, change / rms)
    return largest, relative


def _values(ours: Tensors, theirs: Tensors) -> Tensors:
    """Ragged outputs as flat ones, over the values that both sides have."""
    return ours | {
        name: np.concatenate(
            [a.ravel()[: b.size] for a, b in zip(array, theirs[name], strict=True)]
        )
        for name, array in ours.items()
        if is_ragged(array)
    }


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
            "padding", f"{detail}; {setting.name}", as_ragged(alone[: len(own)]), as_ragged(own)
        )


def company_trial(alone: Setting, inputs: Tensors, axes: OpenAxes, together: Tensors) -> Trial:
    """`together` holds the outputs of rows that were sent at once, for the model to pad."""
    outputs = alone.run([rectangular(row, axes) for row in split(inputs, 1)])
    detail = f"alone against {count_rows(inputs)} rows of mixed lengths"
    return compare("padding", detail, as_ragged(outputs), together)


def as_ragged(parts: Sequence[Tensors]) -> Tensors:
    """Outputs of any shapes, as ragged rows."""
    return join([{name: ragged(map(np.asarray, a)) for name, a in part.items()} for part in parts])


def _front(row: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(row[tuple(map(slice, shape[: row.ndim]))])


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


_QUICK_ROWS, _QUICK_LENGTH = 4, 64


def quick_trials(engine: Engine) -> list[Trial]:
    """What export asks of a bundle before it is published: every kind of trial, on a few rows."""
    manifest = engine.bundle.manifest
    schema = schema_for(manifest.inputs, manifest.table, manifest.length)
    if manifest.length:
        rows = trial_rows(None, schema, _QUICK_ROWS)
    else:  # The model answers these, which it need not do for any others that are made up.
        rows = take(manifest.probe_rows()[0], slice(2 * _QUICK_ROWS))
    setting = one_at_a_time(f"{engine.threads} threads", engine.run)
    return bundle_trials(engine, [setting], rows, farthest=_QUICK_LENGTH)


def bundle_trials(
    engine: Engine, settings: list[Setting], inputs: Tensors, farthest: int = sys.maxsize
) -> list[Trial]:
    manifest, (trials, _) = engine.bundle.manifest, run_trials(settings, inputs)
    if length := manifest.length:
        axes = manifest.open_inputs
        trials.append(company_trial(settings[-1], inputs, axes, as_ragged([engine.run(inputs)])))
        if can_be_padded(manifest):
            trials += padding_trials(settings[-1], inputs, axes, min(length.longest, farthest))
    return trials


def can_be_padded(manifest: Manifest) -> bool:
    return bool(manifest.length and manifest.length.padding and manifest.arithmetic == "exact")


def one_at_a_time(name: str, run: Callable[[Tensors], Tensors]) -> Setting:
    return Setting(name, lambda batches: [run(batch) for batch in batches])
