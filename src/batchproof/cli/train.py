import argparse
from pathlib import Path

from batchproof.options.flags import add_options, given_options
from batchproof.terminal import say

HELP = "Train a model on a table."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from batchproof.options.training import TrainingOptions

    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="CSV, TSV, Parquet, JSON Lines, xlsx or npz")
    add("--out", required=True, type=Path, metavar="models/NAME", help="gains the next version")
    add("--test", type=Path, metavar="FILE", help="judge the model on this file")
    add_options(parser, TrainingOptions)


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import REPORT, open_bundle
    from batchproof.bundle.summary import export_lines, score_lines
    from batchproof.options.training import TrainingOptions
    from batchproof_training.trainer import train

    options = given_options(args, TrainingOptions)
    trained = train(args.data, out=args.out, test=args.test, verbose=True, **options)
    bundle = open_bundle(trained.path)
    stats, path = bundle.stats(), args.out / bundle.version
    say(*score_lines(stats), *export_lines(bundle.manifest, stats))
    say(f"Wrote {path}, with a report in {path / REPORT}")
