import argparse
from pathlib import Path

from batchproof.errors import BatchproofError
from batchproof.terminal import say, warn

HELP = "Show what a model takes, gives and promises, and the history of its versions."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="models/NAME")


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import REPORT, open_bundle
    from batchproof.bundle.summary import (
        export_lines,
        origin_lines,
        score_lines,
        signature_lines,
        timeline_lines,
    )

    bundle = open_bundle(args.model)
    bundle.check()
    manifest, stats = bundle.manifest, bundle.stats()
    say(f"{bundle.name}, version {bundle.version}", f"Hash: {bundle.model_hash}")
    say(*signature_lines(manifest, stats), *score_lines(stats), *export_lines(manifest, stats))
    say(*origin_lines(stats))
    if REPORT in manifest.files:
        say(f"Report: {bundle.path / REPORT}")
    if not bundle.version.isdigit():
        return  # A version kept outside a model's folder has no history.
    try:
        say(*timeline_lines(bundle.path.parent))
    except BatchproofError as error:  # The version that was asked for is sound all the same.
        warn(str(error))
