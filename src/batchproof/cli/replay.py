import argparse
from collections import defaultdict
from pathlib import Path

from batchproof.cli.arguments import DEVICE_HELP
from batchproof.errors import BatchproofError
from batchproof.terminal import say

HELP = "Run the rows of a decision log again, and compare the bits."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", type=Path, metavar="FOLDER", help="what `serve --decision-log` wrote")
    add("models", type=Path, help="the folder of models")
    add("--id", metavar="REQUEST_ID", help="show the decisions of one request, in words")
    add("--against", metavar="VERSION", help="show what this version would have changed")
    add("--device", default="auto", help=DEVICE_HELP)


def run(args: argparse.Namespace) -> int:
    from batchproof.audit import report
    from batchproof.audit.log import Record, read_log
    from batchproof.audit.replay import Challenge, Models, Tally, challenge, replay

    models, tally = Models(args.models, args.device), Tally()
    challenges: dict[str, Challenge] = defaultdict(Challenge)
    lines = read_log(args.log, (args.id or "").encode(errors="replace"))
    wanted = (
        x for x in lines if not (args.id and isinstance(x, Record) and x.request_id != args.id)
    )
    for batch in replay(wanted, models, tally):
        first, others = batch.records[0], []
        if args.against:
            try:
                others = challenge(batch, models.challenger(first, args.against))
                challenges[first.model].count(batch, others)
            except BatchproofError as error:
                tally.skipped[f"Against {args.against} of {first.model}: {error}"] += len(
                    batch.records
                )
        if args.id:
            say(*report.decision_lines(batch, others))
    if args.id and not (tally.same or tally.different or tally.skipped or tally.torn):
        raise BatchproofError(f"The log has no request with the id {args.id!r}.")
    say(*report.tally_lines(tally))
    for name, found in challenges.items():
        say(*report.challenge_lines(name, args.against, found))
    return 1 if tally.different else 2 if tally.skipped else 0
