import argparse
from pathlib import Path

from batchproof.terminal import say

HELP = "Choose the version that serves. To roll back, promote an older one."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="models/NAME")
    parser.add_argument(
        "version", metavar="VERSION", help="a number, or at least 8 hex digits of a hash"
    )


def run(args: argparse.Namespace) -> None:
    from batchproof.bundle.folder import Bundle, promote
    from batchproof.runtime.engine import Engine
    from batchproof.scorer import Scorer

    def load(bundle: Bundle) -> None:
        bundle.check()
        Scorer(Engine(bundle, device="cpu"))  # A card's memory belongs to the running server.

    bundle = promote(args.model, args.version, load)
    say(
        f"Promoted {bundle.name} version {bundle.version}, hash {bundle.model_hash}",
        "Running servers switch once they have loaded it. New versions wait to be promoted.",
    )
