import argparse
from pathlib import Path

from batchproof.errors import BatchproofError
from batchproof.options.flags import add_options, given_options
from batchproof.terminal import say, stages

HELP = "Bring a model of your own: make it exact, check it against the original, and write it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from batchproof.options.exporting import ExportOptions

    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="SOURCE",
        help="FILE.onnx, LightGBM's .txt, XGBoost's .json or .ubj, or from Hugging Face an "
        "OWNER/NAME or a folder",
    )
    add("--out", type=Path, metavar="models/NAME", help="default for a source.onnx: its own model")
    add_options(parser, ExportOptions)


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import MANIFEST
    from batchproof.compiler.export import export_model, report_lines
    from batchproof.options.exporting import ExportOptions

    out = args.out
    if out is None:
        if not (args.file.parent / MANIFEST).exists():
            raise BatchproofError("Say where the model goes: --out models/NAME")
        out = args.file.absolute().parent.parent
    options = given_options(args, ExportOptions)
    with stages() as progress:
        bundle, notes = export_model(args.file, out, progress=progress, **options)
    say(*report_lines(bundle, notes), f"Wrote {out / bundle.version}")
