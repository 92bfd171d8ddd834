"""From an ONNX file, and the files that go with it, to a bundle."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from batchproof.bundle import folder
from batchproof.bundle.manifest import Arithmetic
from batchproof.columns.codec import Codec
from batchproof.errors import BatchproofError
from batchproof.graphs.reading import Shapes, input_specs, read_onnx
from batchproof.tensors import count_rows
from batchproof_training.export.conversion import carried, convert
from batchproof_training.export.prepare.naming import calibration_rows, name_columns
from batchproof_training.export.publish import publish


def export_file(
    path: Path,
    out: Path,
    *,
    arithmetic: Arithmetic | None = None,
    calibrate: Path | None = None,
    columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    shapes: Shapes | None = None,
    run_rows: int | None = None,
) -> tuple[folder.Bundle, list[str]]:
    """Export an ONNX file as the next version under `out`. Also returns notes for the user."""
    folder.check_destination(out)
    model = read_onnx(path)
    trained, _ = carried(model)
    if trained and (columns or ignore):
        raise BatchproofError("A model that was trained here already has its columns' names.")
    if ignore and not calibrate:
        raise BatchproofError("--ignore names a column of the file that --calibrate gives.")
    specs, baked = input_specs(model, shapes or {})
    specs = [spec for spec in specs if spec.size]
    table = trained or name_columns(model, specs, baked, columns, calibrate, ignore)
    rows = calibration_rows(calibrate, Codec(specs, table)) if calibrate else None
    draft = convert(
        model, arithmetic=arithmetic, rows=rows, shapes=shapes, run_rows=run_rows, table=table
    )
    if rows and table and not trained:
        # Only now, since these rows are behind the columns' statistics and not the norms'.
        draft.stats = msgspec.structs.replace(draft.stats, rows=count_rows(rows))
    extra = {folder.SOURCE: model.SerializeToString()} if trained else {}
    return publish(draft, out, extra), draft.notes
