"""Verifying a bundle or an ONNX file on this machine."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from batchproof.bundle.folder import open_bundle
from batchproof.bundle.manifest import Manifest, open_axes
from batchproof.compiler.frontend.column_usage import find_table
from batchproof.compiler.onnx_file import Shapes, input_specs, read_onnx
from batchproof.errors import BatchproofError, first_line
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import Session, open_session, run_session
from batchproof.schema.codec import Codec
from batchproof.scorer import Scorer
from batchproof.tensors import Tensors, count_rows, take
from batchproof.trials import (
    OWN_PADDING,
    Report,
    Setting,
    Trial,
    assumed_length,
    by_row,
    company_trial,
    conclude,
    padding_trials,
    rectangular,
    run_trials,
    trial_count,
    trial_rows,
)
from batchproof.verify.culprit import FILE_SETTINGS, first_differing_node

_QUICK_ROWS, _QUICK_LENGTH = 4, 64


def verify_bundle(path: Path, data: Path | None, device: str) -> Report:
    bundle = open_bundle(path)
    manifest = bundle.manifest
    engine = Engine(bundle, device=device, threads=4)
    scorer, count = Scorer(engine), trial_count(manifest.inputs)
    inputs = scorer.check(trial_rows(data, scorer.codec, count, bundle.stats().columns))
    notes = [f"{manifest.arithmetic} arithmetic on {engine.device}.", *engine.notes]
    if engine.threads == 1:
        settings = [_setting("1 thread", engine.run)]
        notes.append("Here this model always runs on one thread, so threads were not varied.")
    else:
        settings = [
            _setting("1 thread", Engine(bundle, device="cpu", threads=1).run),
            _setting(f"{engine.threads} threads", engine.run),
        ]
        if manifest.arithmetic == "float32":
            notes.append(
                "Each float32 run keeps to one thread. More threads make whole runs side by side, "
                "unless a run is too quick to gain by it."
            )
    if manifest.length and not _can_be_padded(manifest):
        notes.append(OWN_PADDING)
    return conclude(str(path), _bundle_trials(engine, settings, inputs), None, notes)


def quick_trials(engine: Engine) -> list[Trial]:
    """What export asks of a bundle before it is published: every kind of trial, on a few rows."""
    manifest = engine.bundle.manifest
    codec = Codec(manifest.inputs, manifest.table, manifest.length)
    if manifest.length:
        rows = trial_rows(None, codec, _QUICK_ROWS, ())
    else:  # The model answers these, which it need not do for any others that are made up.
        rows = take(manifest.probe_rows()[0], slice(2 * _QUICK_ROWS))
    setting = _setting(f"{engine.threads} threads", engine.run)
    return _bundle_trials(engine, [setting], rows, farthest=_QUICK_LENGTH)


def _bundle_trials(
    engine: Engine, settings: list[Setting], inputs: Tensors, farthest: int = sys.maxsize
) -> list[Trial]:
    manifest, (trials, _) = engine.bundle.manifest, run_trials(settings, inputs)
    if length := manifest.length:
        axes = manifest.open_inputs
        trials.append(company_trial(settings[-1], inputs, axes, by_row([engine.run(inputs)])))
        if _can_be_padded(manifest):
            trials += padding_trials(settings[-1], inputs, axes, min(length.longest, farthest))
    return trials


def _can_be_padded(manifest: Manifest) -> bool:
    return bool(manifest.length and manifest.length.padding and manifest.arithmetic == "exact")


def verify_file(
    path: Path, data: Path | None, shapes: Shapes, max_length: int | None = None
) -> Report:
    model = read_onnx(path)
    specs, baked = input_specs(model, shapes, open_length=max_length is not None)
    axes = open_axes(specs)
    if max_length and not axes:
        raise BatchproofError(f"--max-length is for an open size, and {path} has none left.")
    count = max(trial_count(specs), baked or 0)
    filled = [spec for spec in specs if spec.size]
    codec = (
        Codec(filled, None, assumed_length(max_length))
        if axes
        else Codec(filled, find_table(model, filled, baked))
    )
    mixed = codec.with_text(trial_rows(data, codec, count, ()))
    rows = count_rows(mixed)
    mixed |= {s.name: np.empty((rows, *s.shape), s.dtype) for s in specs if not s.size}
    inputs = rectangular(mixed, axes)
    if rows < (baked or 0):
        raise BatchproofError(f"The model takes batches of {baked}, and {data} has fewer rows.")
    try:
        settings = [file_setting(model, name) for name in FILE_SETTINGS]
        trials, found = run_trials(settings, inputs, baked=baked)
        node = first_differing_node(model, inputs, found) if found else None
        if max_length:
            trials += padding_trials(_singly(model, baked or 1), mixed, axes, max_length)
    except BatchproofError:
        raise
    except Exception as error:  # onnxruntime's exceptions share no other base.
        raise BatchproofError(f"onnxruntime cannot run {path}: {first_line(error)}.") from error
    notes = ["Run by plain onnxruntime on the CPU."]
    if found and not node:
        notes.append("No single node differs: the cause is in nodes that the optimiser fuses.")
    if baked:
        notes.append(f"The file takes batches of {baked} only, so the size was not varied.")
    report = conclude(str(path), trials, node, notes)
    # The node is that of another difference. No trace is made of one that padding causes.
    return conclude(str(path), trials, None, notes) if report.cause == "padding" else report


def file_setting(model: onnx.ModelProto, name: str) -> Setting:
    threads, optimise = FILE_SETTINGS[name]
    session = open_session(model.SerializeToString(), threads=threads, optimise=optimise)
    return _setting(name, partial(_flat, session))


def _singly(model: onnx.ModelProto, copies: int) -> Setting:
    """Runs one row, repeated to fill a batch whose size is baked in. Outputs keep their shapes."""
    session = open_session(model.SerializeToString())
    return _setting("1 thread", lambda row: _rows_first(session, take(row, [0] * copies)))


def _setting(name: str, run: Callable[[Tensors], Tensors]) -> Setting:
    return Setting(name, lambda batches: [run(batch) for batch in batches])


def _flat(session: Session, inputs: Tensors) -> Tensors:
    outputs = _rows_first(session, inputs)
    return {name: array.reshape(len(array), -1) for name, array in outputs.items()}


def _rows_first(session: Session, inputs: Tensors) -> Tensors:
    """The outputs as numeric arrays with a row for each input row."""
    rows, outputs = count_rows(inputs), {}
    for name, value in run_session(session, inputs).items():
        if isinstance(value, list):  # ZipMap's list of maps
            value = np.array(
                [list(item.values()) if isinstance(item, dict) else item for item in value]
            )
        if value.dtype.kind == "O":
            value = value.astype("U64").reshape(rows, -1).view(np.uint32)
        axes = [axis for axis, length in enumerate(value.shape) if length == rows]
        # An output that has no rows belongs to all of them.
        outputs[name] = np.moveaxis(value, axes[0], 0) if axes else np.stack([value] * rows)
    return outputs
