"""Verifying a bundle or an ONNX file on this machine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from batchproof.bundle.folder import open_bundle
from batchproof.columns.codec import Codec
from batchproof.columns.samples import model_rows
from batchproof.errors import BatchproofError, first_line
from batchproof.graphs.columns import find_table
from batchproof.graphs.reading import Shapes, input_specs, read_onnx
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import Session, open_session, run_session
from batchproof.scoring.scorer import Scorer
from batchproof.tensors import Tensors, count_rows
from batchproof.verify.culprit import FILE_SETTINGS, first_differing_node
from batchproof.verify.sample import trial_count, trial_rows
from batchproof.verify.trials import Report, Setting, run_trials


def verify_bundle(path: Path, data: Path | None, device: str) -> Report:
    bundle = open_bundle(path)
    manifest = bundle.manifest
    codec, count = Codec(manifest.inputs, manifest.table), trial_count(manifest.inputs)
    inputs = (
        trial_rows(data, codec, count)
        if data
        else model_rows(codec, bundle.stats().columns, count, 1)
    )
    engine = Engine(bundle, device=device, threads=4)
    notes = [f"{manifest.arithmetic} arithmetic on {engine.device}.", *engine.notes]
    if engine.threads == 1:
        settings = [_setting("1 thread", engine.run)]
        notes.append("Here this model always runs on one thread, so threads were not varied.")
    else:
        settings = [
            _setting("1 thread", Engine(bundle, device="cpu", threads=1).run),
            _setting(f"{engine.threads} threads", engine.run),
        ]
    trials, found = run_trials(settings, Scorer(engine).check(inputs))
    return Report(str(path), not found, found.cause if found else None, None, trials, notes)


def verify_file(path: Path, data: Path | None, shapes: Shapes) -> Report:
    model = read_onnx(path)
    specs, baked = input_specs(model, shapes)
    count = max(trial_count(specs), baked or 0)
    filled = [spec for spec in specs if spec.size]
    codec = Codec(filled, find_table(model, filled, baked))
    inputs = codec.with_text(
        trial_rows(data, codec, count) if data else model_rows(codec, (), count, 1)
    )
    rows = count_rows(inputs)
    inputs |= {s.name: np.empty((rows, *s.shape), s.dtype) for s in specs if not s.size}
    if rows < (baked or 0):
        raise BatchproofError(f"The model takes batches of {baked}, and {data} has fewer rows.")
    try:
        settings = [file_setting(model, name) for name in FILE_SETTINGS]
        trials, found = run_trials(settings, inputs, baked=baked)
        node = first_differing_node(model, inputs, found) if found else None
    except BatchproofError:
        raise
    except Exception as error:  # onnxruntime's exceptions share no other base.
        raise BatchproofError(f"onnxruntime cannot run {path}: {first_line(error)}.") from error
    notes = ["Run by plain onnxruntime on the CPU."]
    if found and not node:
        notes.append("No single node differs: the cause is in nodes that the optimiser fuses.")
    if baked:
        notes.append(f"The file takes batches of {baked} only, so the size was not varied.")
    return Report(str(path), not found, found.cause if found else None, node, trials, notes)


def file_setting(model: onnx.ModelProto, name: str) -> Setting:
    threads, optimise = FILE_SETTINGS[name]
    session = open_session(model.SerializeToString(), threads=threads, optimise=optimise)
    return _setting(name, partial(_by_row, session))


def _setting(name: str, run: Callable[[Tensors], Tensors]) -> Setting:
    return Setting(name, lambda batches: [run(batch) for batch in batches])


def _by_row(session: Session, inputs: Tensors) -> Tensors:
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
        by_row = np.moveaxis(value, axes[0], 0) if axes else np.stack([value] * rows)
        outputs[name] = by_row.reshape(rows, -1)
    return outputs
