import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from batchproof.cli.arguments import DEVICE_HELP
from batchproof.errors import BatchproofError
from batchproof.options.flags import SHAPE, positive_int
from batchproof.terminal import aligned, say

if TYPE_CHECKING:
    from batchproof.trials import Report

HELP = "Find out whether, and why, a model's answers change with the batch."

_MEANINGS = {
    "randomness": "the same batch gives other answers each time.",
    "row mixing": "a row's answer is computed from other rows.",
    "padding": "a row's answer depends on how far it is padded, and so on its neighbours' lengths.",
    "rounding": "rows are independent, but the order of the arithmetic changes their last bits.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "subject", metavar="MODEL", help="models/NAME, FILE.onnx or http://HOST:PORT/v2/models/NAME"
    )
    add("--data", type=Path, metavar="DATA", help="rows to use instead of generated ones")
    add("--json", action="store_true", help="print the result as JSON")
    add("--shape", default={}, **SHAPE)
    add(
        "--max-length",
        type=positive_int,
        metavar="N",
        help="for a file or another server: leave one size open up to N, and vary the padding",
    )
    add("--device", help=f"for models/NAME: {DEVICE_HELP}")


def run(args: argparse.Namespace) -> int:
    from batchproof.bundle.disk import pretty_json
    from batchproof.verify.local import verify_bundle, verify_file
    from batchproof.verify.remote import verify_server

    path = Path(args.subject)
    if args.subject.startswith(("http://", "https://")):
        report = verify_server(args.subject, args.data, args.shape, args.max_length)
        if args.device:
            report.notes.append("--device was not used, since a server chooses its own.")
    elif path.is_file() or (path.suffix == ".onnx" and not path.exists()):
        if args.device not in (None, "auto", "cpu"):
            raise BatchproofError("--device is for models/NAME. An ONNX file is run on the CPU.")
        report = verify_file(path, args.data, args.shape, args.max_length)
    else:
        if args.shape or args.max_length:
            option = "--shape" if args.shape else "--max-length"
            raise BatchproofError(f"{option} is for a file or a server. A bundle has its shapes.")
        report = verify_bundle(path, args.data, args.device or "auto")
    if args.json:
        sys.stdout.buffer.write(pretty_json(report))
    else:
        say(*_lines(report))
    return 0 if report.same else 1


def _lines(report: "Report") -> list[str]:
    table = [("Varied", "Rows changed", "Largest change", "How")]
    for trial in report.trials:
        largest = f"{trial.largest_change:.1e}" if trial.changed else ""
        table.append((trial.varied, f"{trial.changed} of {trial.rows}", largest, trial.detail))
    lines = [*aligned(table), *report.notes]
    if report.cause is None:
        return [*lines, "No bit changed in these trials. Other rows and machines were not tried."]
    lines.append(f"The answers differ, by {report.cause}: {_MEANINGS[report.cause]}")
    if report.first_node:
        lines.append(f"The first difference is at {report.first_node}.")
    return lines
