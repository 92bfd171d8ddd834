import argparse
from pathlib import Path

from batchproof.commands.arguments import add_shape, positive
from batchproof.errors import BatchproofError
from batchproof.terminal import say

HELP = "Fold an ONNX file's batch norms, make it exact, and write it as a model."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE.onnx")
    add("--out", type=Path, metavar="models/NAME", help="default for a source.onnx: its own model")
    add("--arithmetic", choices=["exact", "float32"], help="default: exact where it is possible")
    add("--calibrate", type=Path, metavar="DATA", help="real rows, as a table, .npy or .npz")
    add_shape(parser)
    add(
        "--run-rows", type=positive, metavar="N", help="rows in a run; float32 pads every run to it"
    )


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import MANIFEST
    from batchproof.bundle.summary import export_lines
    from batchproof_training.export.publish import export_file

    out = args.out
    if out is None:
        if not (args.file.parent / MANIFEST).exists():
            raise BatchproofError("Say where the model goes: --out models/NAME")
        out = args.file.absolute().parent.parent
    bundle, notes = export_file(
        args.file,
        out,
        arithmetic=args.arithmetic,
        calibrate=args.calibrate,
        shapes=dict(args.shape),
        run_rows=args.run_rows,
    )
    say(*export_lines(bundle.manifest, bundle.stats()), *notes, f"Wrote {out / bundle.version}")
