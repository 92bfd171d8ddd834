import argparse
import csv
from pathlib import Path

from batchproof.errors import BatchproofError
from batchproof.options.flags import SHAPE, ByName, positive_int, sizes
from batchproof.terminal import say, stages

HELP = "Bring a model of your own: make it exact, check it against the original, and write it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="SOURCE",
        help="FILE.onnx, LightGBM's .txt, XGBoost's .json or .ubj, or from Hugging Face an "
        "OWNER/NAME or a folder",
    )
    add("--out", type=Path, metavar="models/NAME", help="default for a source.onnx: its own model")
    add("--arithmetic", choices=["exact", "float32"], help="default: exact where it is possible")
    add(
        "--precision",
        choices=["full", "int16", "int8"],
        default="full",
        help="of an exact model's large products: fewer bits are quicker (default: full)",
    )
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
    add(
        "--expected",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column of DATA with the original's answers: its value, or the probability of "
        "--positive or else of the last class",
    )
    add(
        "--missing",
        action="append",
        metavar="TEXT",
        help='what marks a missing value, instead of NA and the like; "" says that nothing does',
    )
    add(
        "--classes",
        type=_names,
        default=[],
        metavar="a,b",
        help="new names in the model's order, or its own in any",
    )
    add("--positive", metavar="CLASS", help="the class that is decided on, such as a default")
    add(
        "--threshold",
        metavar="P",
        help="predict --positive from this probability on; none drops the present version's cutoff",
    )
    add(
        "--reference",
        type=Path,
        metavar="DATA",
        help="the rows that reasons compare with, such as approved applicants; up to 100 are "
        "kept in the model (default: one typical row of --calibrate)",
    )
    add("--shape", default={}, **SHAPE)
    add(
        "--max-length",
        type=positive_int,
        metavar="N",
        help="leave one axis of the inputs open, up to N (default with --tokenizer: 512)",
    )
    add("--tokenizer", type=Path, metavar="tokenizer.json", help="let the model take texts")
    add("--pooling", choices=["mean", "cls", "last"], help="make one embedding of a row's tokens")
    add("--normalize", action="store_true", help="scale the embedding to a length of 1")
    add(
        "--prompt",
        type=_prompt,
        action=ByName,
        default={},
        metavar="NAME=TEXT",
        help="what a request's prompt_name puts before each text",
    )
    add(
        "--dimensions",
        type=sizes,
        action="extend",
        default=[],
        metavar="N,N",
        help="the shorter sizes that the embeddings were trained for",
    )
    add(
        "--image-size",
        type=sizes,
        metavar="N",
        help="let an ONNX file take images: resize their shorter side to N, or stretch them to H,W",
    )
    add("--crop", type=sizes, metavar="N", help="then keep the middle N by N pixels, or H,W")
    add("--mean", type=_numbers, metavar="R,G,B", help="to subtract from pixels between 0 and 1")
    add("--std", type=_numbers, metavar="R,G,B", help="to divide them by")
    add("--resample", choices=["bilinear", "bicubic"], help="how to resize (default: bilinear)")
    add(
        "--run-rows",
        type=positive_int,
        metavar="N",
        help="rows in a run; float32 pads every run to it",
    )


def _prompt(text: str) -> tuple[str, str]:
    name, equals, prompt = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=TEXT, not {text!r}")
    return name, prompt


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers and commas, not {text!r}") from None


def _names(text: str) -> list[str]:
    """The names as a header has them, so that one can be pasted."""
    lines = csv.reader(text.lstrip("\N{BYTE ORDER MARK}").splitlines(), skipinitialspace=True)
    return [name.strip() for line in lines for name in line] or [""]


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import MANIFEST
    from batchproof.compiler.export import export_model, report_lines

    out = args.out
    if out is None:
        if not (args.file.parent / MANIFEST).exists():
            raise BatchproofError("Say where the model goes: --out models/NAME")
        out = args.file.absolute().parent.parent
    options = {k: v for k, v in vars(args).items() if k not in ("file", "out", "run")}
    options |= {"shapes": dict(options.pop("shape")), "prompts": dict(options.pop("prompt"))}
    with stages() as progress:
        bundle, notes = export_model(args.file, out, progress=progress, **options)
    say(*report_lines(bundle, notes), f"Wrote {out / bundle.version}")
