import argparse
from datetime import UTC, datetime
from pathlib import Path

from batchproof.errors import counted
from batchproof.terminal import say, warn

HELP = "Erase one person's rows from a decision log, or all before a date."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, metavar="FOLDER", help="the decision log")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--id", help="a row's own id, as it was sent in row_ids")
    add("--request-id", metavar="ID", help="a request's X-Request-Id, for all of its rows")
    add("--before", type=_time, metavar="DATE", help="such as 2026-01-31 or 2026-01-31T12:00 (UTC)")
    parser.add_argument("--dry-run", action="store_true", help="count the rows, and erase nothing")


def run(args: argparse.Namespace) -> int:
    from batchproof.audit.forget import Selection, forget

    done = forget(args.log, Selection(args.id, args.request_id, args.before), dry_run=args.dry_run)
    say(f"{'Would erase' if args.dry_run else 'Erased'} {counted(done.erased, 'record')}.")
    if done.left:
        warn("error: Some rows may remain.", *(f"  {sentence}" for sentence in done.left))
    return 2 if done.left else 0


def _time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected YYYY-MM-DD, not {text!r}") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
