import argparse
from pathlib import Path

from batchproof.cli.arguments import DEVICE_HELP
from batchproof.terminal import say

HELP = "Check that a decision log is whole, run its rows again, and compare the bits."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", type=Path, metavar="FOLDER", help="what `serve --decision-log` wrote")
    add("models", type=Path, help="the folder of models")
    add("--id", help="show the decisions of one row or request, in words")
    add("--against", metavar="[NAME/]VERSION", help="show what this version would have changed")
    add(
        "--heads",
        type=Path,
        action="append",
        metavar="FILE",
        help="a server's own log, to check the chain by; repeat it for several",
    )
    add("--device", default="auto", help=DEVICE_HELP)


def run(args: argparse.Namespace) -> int:
    from batchproof.audit.replay import replay
    from batchproof.audit.report import replay_lines

    found = replay(
        args.log,
        args.models,
        id=args.id,
        against=args.against,
        heads=args.heads,
        device=args.device,
    )
    say(*replay_lines(found))
    return found.status
