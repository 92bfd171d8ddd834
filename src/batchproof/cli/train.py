import argparse
from pathlib import Path

from batchproof.cli.arguments import positive, sizes
from batchproof.terminal import say

HELP = "Train a model on a table."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="CSV, TSV, Parquet, JSON Lines, xlsx or npz")
    add(
        "--target",
        required=True,
        type=_text,
        metavar="COLUMN",
        help="a name, or a position: -1 is the last",
    )
    add("--out", required=True, type=Path, metavar="models/NAME", help="gains the next version")
    add(
        "--task", choices=["classification", "regression"], help="default: from the target's values"
    )
    add("--norm", choices=["batch", "layer", "none"], default="batch", help="default: batch")
    add(
        "--hidden",
        type=sizes,
        metavar="N,N",
        help="default: 256,256; for two classes, five of 64,64",
    )
    for name, meaning in (
        ("ignore", "leave a column out"),
        ("category", "read a column as categories"),
        ("number", "read a column as numbers"),
    ):
        add(f"--{name}", action="append", default=[], type=_text, metavar="COLUMN", help=meaning)
    add(
        "--missing",
        action="append",
        type=_text,
        metavar="TEXT",
        help="what marks a missing value, instead of NA and the like",
    )
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252; default: UTF-8")
    add("--weight", type=_text, metavar="COLUMN", help="how much each row counts")
    add("--group", type=_text, metavar="COLUMN", help="validate on whole groups, such as customers")
    add("--positive", type=_text, metavar="CLASS", help="of two classes, the one to find")
    add(
        "--threshold",
        metavar="P",
        help="predict the positive class, by default the rarer, from this probability on; "
        "none drops the cutoff of the version in service",
    )
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--arithmetic", choices=["exact", "float32"], default="exact", help="default: exact")
    add(
        "--freeze",
        choices=["running", "population"],
        default="running",
        help="batch norm's statistics: the running averages (default), or a pass after training",
    )
    add("--epochs", type=positive, metavar="N", help="the most passes over the rows")
    add("--test", type=Path, metavar="FILE", help="judge the model on this file")


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import REPORT, open_bundle
    from batchproof.bundle.summary import export_lines, score_lines
    from batchproof_training.trainer import train

    options = {name: value for name, value in vars(args).items() if name != "run"}
    bundle = open_bundle(train(**options, verbose=True).path)
    stats, path = bundle.stats(), args.out / bundle.version
    say(*score_lines(stats), *export_lines(bundle.manifest, stats))
    say(f"Wrote {path}, with a report in {path / REPORT}")


def _text(argument: str) -> str:
    """In an ASCII locale, Python leaves the UTF-8 of a name such as âge undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")
