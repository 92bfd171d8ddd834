import argparse
import csv
from pathlib import Path

from batchproof.cli.arguments import add_shape, positive
from batchproof.errors import BatchproofError
from batchproof.terminal import say

HELP = "Fold an ONNX file's batch norms, make it exact, and write it as a model."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE.onnx")
    add("--out", type=Path, metavar="models/NAME", help="default for a source.onnx: its own model")
    add("--arithmetic", choices=["exact", "float32"], help="default: exact where it is possible")
    add("--calibrate", type=Path, metavar="DATA", help="real rows, as a table, .npy, .npz or .txt")
    add(
        "--columns",
        type=_names,
        default=[],
        metavar="a,b,c",
        help="a name for each input value, in the model's order (default: the header of DATA)",
    )
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column of DATA that the model does not take, such as the target",
    )
    add_shape(parser)
    add(
        "--max-length",
        type=positive,
        metavar="N",
        help="leave one axis of the inputs open, up to N (default with --tokenizer: 512)",
    )
    add("--tokenizer", type=Path, metavar="tokenizer.json", help="let the model take texts")
    add("--pooling", choices=["mean", "cls"], help="make one embedding of a row's tokens")
    add("--normalize", action="store_true", help="scale the embedding to a length of 1")
    add(
        "--run-rows", type=positive, metavar="N", help="rows in a run; float32 pads every run to it"
    )


def _names(text: str) -> list[str]:
    """The names as a header has them, so that one can be pasted."""
    lines = csv.reader(text.lstrip("\N{BYTE ORDER MARK}").splitlines(), skipinitialspace=True)
    return [name.strip() for line in lines for name in line] or [""]


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from batchproof.bundle.folder import MANIFEST
    from batchproof.bundle.summary import column_lines, export_lines
    from batchproof.compiler.export import export_file

    out = args.out
    if out is None:
        if not (args.file.parent / MANIFEST).exists():
            raise BatchproofError("Say where the model goes: --out models/NAME")
        out = args.file.absolute().parent.parent
    with tqdm(
        bar_format="Exporting, step {n} at {elapsed}: {desc}", leave=False, disable=None
    ) as bar:

        def progress(step: str) -> None:
            bar.update()
            bar.set_description_str(step)

        bundle, notes = export_file(
            args.file,
            out,
            arithmetic=args.arithmetic,
            calibrate=args.calibrate,
            columns=args.columns,
            ignore=args.ignore,
            shapes=dict(args.shape),
            run_rows=args.run_rows,
            max_length=args.max_length,
            tokenizer=args.tokenizer,
            pooling=args.pooling,
            normalize=args.normalize,
            progress=progress,
        )
    say(*column_lines(bundle.manifest))
    say(*export_lines(bundle.manifest, bundle.stats()), *notes, f"Wrote {out / bundle.version}")
