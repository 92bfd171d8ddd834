import argparse
from pathlib import Path

from batchproof.terminal import say, warn

HELP = "Choose the version that serves. To roll back, promote an older one."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="models/NAME")
    add("version", metavar="VERSION", help="a number, or at least 8 hex digits of a hash")
    add("--why", metavar="TEXT", help="the reason, kept in the model's history")


def run(args: argparse.Namespace) -> None:
    from batchproof.audit.promotion import promote_version

    bundle = promote_version(args.model, args.version, args.why, lambda s: warn(f"warning: {s}"))
    say(
        f"Promoted {bundle.name} version {bundle.version}, hash {bundle.model_hash}",
        "Running servers switch once they have loaded it. New versions wait to be promoted.",
    )
