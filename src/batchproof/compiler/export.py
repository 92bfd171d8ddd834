"""From a model as the user has it to a bundle: import, calibrate, compile, compare, publish."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle import folder
from batchproof.bundle.decision import NO_CUTOFF, check_successor
from batchproof.bundle.manifest import open_axes
from batchproof.bundle.stats import Parity
from batchproof.bundle.summary import column_lines, export_lines, length_lines, meaning_lines
from batchproof.compiler.frontend.calibration_rows import Calibration
from batchproof.compiler.frontend.classes import find_prediction, with_both_classes
from batchproof.compiler.frontend.imported import Imported
from batchproof.compiler.frontend.sources import import_source
from batchproof.compiler.intake import Intake, take_in
from batchproof.compiler.ir.execute import open_graph, runtime_errors
from batchproof.compiler.judge.comparison import SEARCHED_ROWS, Expected, compare, expectations
from batchproof.compiler.judge.table_models import compare_on_tables
from batchproof.compiler.pipeline import compile_model
from batchproof.compiler.publish import pack, publish
from batchproof.compiler.reason_basis import describe_reasons, find_basis
from batchproof.compiler.stages import Compiled
from batchproof.errors import BatchproofError
from batchproof.memory import release_memory
from batchproof.options.exporting import ExportOptions
from batchproof.schema.text_input import TextInput
from batchproof.scorer import Scorer
from batchproof.tensors import count_rows, cut, take
from batchproof.terminal import say, stages

_WORTH_RELEASING = 2**26


def export(
    source: Any, *, out: str | os.PathLike[str], verbose: bool = False, **options: Any
) -> Path:
    """Export a model as the next version under `out`, and return that version's folder.

    `source` is a file, a folder or a Hugging Face name, or in memory a PyTorch module or a fitted
    model of LightGBM, XGBoost, CatBoost or scikit-learn. The options are those of `batchproof
    export`, with `shapes` and `prompts` as dicts. `calibrate` and `reference` are paths, or rows
    as `Model.predict` takes them. Raises `ParityError` if the answers are not the original's.
    """
    with stages() if verbose else nullcontext(str) as progress:
        bundle, notes = export_model(source, Path(out), progress=progress, **options)
    if verbose:
        say(*report_lines(bundle, notes))
    elif doubts := [*bundle.stats().fallback, *(x for x in notes if x.startswith("Warning"))]:
        warnings.warn("\n".join(doubts), stacklevel=2)
    return bundle.path


def report_lines(bundle: folder.Bundle, notes: Sequence[str]) -> list[str]:
    manifest = bundle.manifest
    about = [*column_lines(manifest), *length_lines(manifest), *meaning_lines(manifest)]
    return [*about, *export_lines(manifest, bundle.stats()), *notes]


def export_model(
    source: Any, out: Path, *, progress: Callable[[str], object] = str, **given: Any
) -> tuple[folder.Bundle, list[str]]:
    """Also returns notes for the user."""
    options = ExportOptions(**given)
    folder.check_destination(out)
    progress("reading")
    imported = import_source(source, options, progress)
    if options.decides:
        imported = with_both_classes(imported)
    intake = take_in(imported, options)
    check_successor(
        out,
        intake.decision,
        drops_cutoff=options.threshold == NO_CUTOFF,
        renames_classes=bool(options.classes),
    )
    compiled = compile_model(imported.file, **intake.options, progress=progress)
    compiled = _described(compiled, imported, options, intake)
    files, notes = dict(intake.files), [*intake.notes, *compiled.notes]
    if basis := find_basis(compiled, intake.schema, intake.reference):
        files[folder.REASONS] = basis.to_bytes()

    progress("loading the result, and trying it in batches")
    real, library, landmarks = intake.calibration, intake.library, imported.landmarks
    # Each of these holds a copy of the weights, so it goes before the next is made.
    del imported
    large = sum(x.nbytes for x in compiled.lowered.graph.weights.values()) > _WORTH_RELEASING
    if large:
        release_memory()
    packed = pack(compiled, files)
    at_full_precision = _answers_at_full_precision(compiled, real)
    del compiled
    if large:
        release_memory()

    def check(scorer: Scorer) -> list[Parity]:
        progress("comparing it with the original")
        if basis:
            notes.append(describe_reasons(scorer, asked=bool(intake.reference)))
        expected = [*at_full_precision, *expectations(scorer.schema, library, real)]
        figures = [compare(scorer, each) for each in expected]
        if library and library.takes_table:
            more, remarks = compare_on_tables(scorer, library, real, landmarks)
            figures += more
            notes.extend(remarks)
        return figures

    bundle = publish(packed, out, check)
    if not bundle.stats().parity:
        notes.append(
            "Warning: no rows were compared with the original, since onnxruntime could not run it "
            "on any. Check the answers with --calibrate DATA --expected COLUMN."
        )
    return bundle, notes


def _answers_at_full_precision(compiled: Compiled, real: Calibration | None) -> list[Expected]:
    """For a model below full precision: they show what the user gave up."""
    traced = compiled.traced
    scores = [spec for spec in traced.outputs if np.dtype(spec.dtype).kind == "f"]
    if compiled.lowered.precision == "full" or not scores or scores[0].is_open:
        return []
    if real:
        inputs = take(real.inputs, slice(SEARCHED_ROWS))
    else:
        inputs = cut(traced.rows.sample, open_axes(traced.graph.inputs))
    output = compiled.prediction.output if compiled.prediction else scores[0].name
    run, answers = open_graph(traced.graph.pruned([output])), []
    with runtime_errors():
        for row in range(count_rows(inputs)):
            feed = {name: np.array(x[row])[None] for name, x in inputs.items()}
            answers.append(run(feed)[output])
    origin = f"the source on {'calibration' if real else 'made-up'} rows"
    return [Expected(origin, inputs, np.concatenate(answers), original=False)]


def _described(
    compiled: Compiled, imported: Imported, options: ExportOptions, intake: Intake
) -> Compiled:
    """The model with its classes, its prompts, and a record of what made it."""
    stats = msgspec.structs.replace(compiled.stats, origin=intake.origin)
    table, outputs = compiled.table, compiled.traced.outputs
    if table and not table.imported:
        return replace(compiled, stats=stats)
    # Only now, since calibration's rows are behind the columns' statistics and not the norms'.
    if intake.calibration and table:
        stats = msgspec.structs.replace(stats, rows=count_rows(intake.calibration.inputs))
    prediction = find_prediction(
        outputs,
        compiled.answers,
        intake.decision,
        alone=imported.answers_alone,
        asked=options.decides,
    )
    text = intake.schema.text if isinstance(intake.schema, TextInput) else None
    if options.dimensions and not all(0 < n <= outputs[0].size for n in options.dimensions):
        raise BatchproofError(f"--dimensions are from 1 to the model's own {outputs[0].size}.")
    return replace(compiled, stats=stats, prediction=prediction, text=text, image=imported.image)
