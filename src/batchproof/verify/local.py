"""Verifying a bundle or an ONNX file on this machine."""

from pathlib import Path

import msgspec
import numpy as np
import onnx

from batchproof.bundle.folder import open_bundle
from batchproof.bundle.manifest import open_axes
from batchproof.compiler.analysis.file_trials import (
    FILE_SETTINGS,
    file_setting,
    first_differing_node,
    rows_first,
)
from batchproof.compiler.frontend.column_usage import find_table
from batchproof.compiler.onnx_file import Shapes, input_specs, read_onnx
from batchproof.errors import BatchproofError, first_line
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import open_session
from batchproof.schema import schema_for
from batchproof.scorer import Scorer
from batchproof.tensors import count_rows, take
from batchproof.trials import (
    OWN_PADDING,
    Report,
    Setting,
    assumed_length,
    bundle_trials,
    can_be_padded,
    conclude,
    one_at_a_time,
    padding_trials,
    rectangular,
    run_trials,
    trial_count,
    trial_rows,
)


def verify_bundle(path: Path, data: Path | None, device: str) -> Report:
    bundle = open_bundle(path)
    manifest = bundle.manifest
    engine = Engine(bundle, device=device, threads=4)
    scorer, count = Scorer(engine), trial_count(manifest.inputs)
    inputs = scorer.schema.check(trial_rows(data, scorer.schema, count))
    notes = [f"{manifest.arithmetic} arithmetic on {engine.device}.", *engine.notes]
    if engine.threads == 1:
        settings = [one_at_a_time("1 thread", engine.run)]
        notes.append("Here this model always runs on one thread, so threads were not varied.")
    else:
        settings = [
            one_at_a_time("1 thread", Engine(bundle, device="cpu", threads=1).run),
            one_at_a_time(f"{engine.threads} threads", engine.run),
        ]
        if manifest.arithmetic == "float32":
            notes.append(
                "Each float32 run keeps to one thread. More threads make whole runs side by side, "
                "unless a run is too quick to gain by it."
            )
    if manifest.length and not can_be_padded(manifest):
        notes.append(OWN_PADDING)
    return conclude(str(path), bundle_trials(engine, settings, inputs), None, notes)


def verify_file(
    path: Path, data: Path | None, shapes: Shapes, max_length: int | None = None
) -> Report:
    model = read_onnx(path)
    specs, fixed_batch = input_specs(model, shapes, open_length=max_length is not None)
    axes = open_axes(specs)
    if max_length and not axes:
        raise BatchproofError(f"--max-length is for an open size, and {path} has none left.")
    count = max(trial_count(specs), fixed_batch or 0)
    filled = [spec for spec in specs if spec.size]
    if axes:
        schema = schema_for(filled, length=assumed_length(max_length))
    else:
        schema = schema_for(filled, find_table(model, filled, fixed_batch))
    mixed = schema.with_text(trial_rows(data, schema, count))
    rows = count_rows(mixed)
    mixed |= {s.name: np.empty((rows, *s.shape), s.dtype) for s in specs if not s.size}
    inputs = rectangular(mixed, axes)
    if rows < (fixed_batch or 0):
        raise BatchproofError(
            f"The model takes batches of {fixed_batch}, and {data} has fewer rows."
        )
    try:
        settings = [file_setting(model, name) for name in FILE_SETTINGS]
        trials, found = run_trials(settings, inputs, fixed_batch=fixed_batch)
        node = first_differing_node(model, inputs, found) if found else None
        if max_length:
            trials += padding_trials(_singly(model, fixed_batch or 1), mixed, axes, max_length)
    except BatchproofError:
        raise
    except Exception as error:  # onnxruntime's exceptions share no other base.
        raise BatchproofError(f"onnxruntime cannot run {path}: {first_line(error)}.") from error
    notes = ["Run by plain onnxruntime on the CPU."]
    if found and not node:
        notes.append("No single node differs: the cause is in nodes that the optimiser fuses.")
    if fixed_batch:
        notes.append(f"The file takes batches of {fixed_batch} only, so the size was not varied.")
    report = conclude(str(path), trials, node, notes)
    if report.cause == "padding":  # That is never traced, so the node is another difference's.
        return msgspec.structs.replace(report, first_node=None)
    return report


def _singly(model: onnx.ModelProto, copies: int) -> Setting:
    """Runs one row, repeated to fill a batch whose size is fixed. Outputs keep their shapes."""
    session = open_session(model.SerializeToString())
    return one_at_a_time("1 thread", lambda row: rows_first(session, take(row, [0] * copies)))
