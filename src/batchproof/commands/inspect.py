import argparse
from pathlib import Path

from batchproof.terminal import say

HELP = "Show what a model takes, gives and promises."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="models/NAME")


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import REPORT, open_bundle
    from batchproof.bundle.summary import export_lines, score_lines, signature_lines

    bundle = open_bundle(args.model)
    bundle.check()
    manifest, stats = bundle.manifest, bundle.stats()
    say(f"{bundle.name}, version {bundle.version}", f"Hash: {bundle.model_hash}")
    say(*signature_lines(manifest, stats), *score_lines(stats), *export_lines(manifest, stats))
    if REPORT in manifest.files:
        say(f"Report: {bundle.path / REPORT}")
