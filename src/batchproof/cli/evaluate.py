import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from batchproof.cli.arguments import DEVICE_HELP
from batchproof.errors import BatchproofError
from batchproof.terminal import aligned, say, warn

if TYPE_CHECKING:
    from batchproof.bundle.folder import Bundle
    from batchproof_training.evaluation.judgement import Judgement, MetricDifference

HELP = "Judge a model on a labelled file, or its logged decisions by their outcomes."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="models/NAME")
    add("data", type=Path, metavar="DATA", help="the true answers, with the columns or the row ids")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--against", type=Path, metavar="models/OTHER", help="give the difference from this one")
    either("--decision-log", type=Path, metavar="FOLDER", help="judge the answers recorded here")
    add("--key", metavar="COLUMN", help="with --decision-log, the column of row ids")
    add("--target", metavar="COLUMN", help="default: the one that the model was trained on")
    add("--weight", metavar="COLUMN", help="how much each row counts")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: UTF-8)")
    add("--device", default="auto", help=DEVICE_HELP)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from batchproof.bundle.folder import open_bundle
    from batchproof.tables.readers import check_encoding_is_used
    from batchproof_training.evaluation.judgement import compare, evaluate, target_of
    from batchproof_training.evaluation.labelled import Labelled
    from batchproof_training.evaluation.logged import evaluate_log

    if (args.decision_log is None) != (args.key is None):
        raise BatchproofError("Give --decision-log FOLDER and --key COLUMN together.")
    check_encoding_is_used(args.encoding, args.data)
    bundles = [open_bundle(path) for path in (args.model, args.against) if path]
    target = args.target or target_of(*bundles)
    data = Labelled(path=args.data, target=target, weight=args.weight, encoding=args.encoding)
    if args.decision_log:
        found = evaluate_log(args.model, data, args.decision_log, args.key, args.device)
        if not args.target:  # An earlier version may have predicted something else.
            target_of(*bundles, *(bundle for bundle, _ in found.versions))
        warn(*found.notices)
        for bundle, judgement in found.versions:
            warn(*judgement.notices)
            _show(bundle, judgement)
        return found.status

    with tqdm(desc="Scoring", unit=" rows", unit_scale=True, leave=False, disable=None) as bar:
        judged = [evaluate(bundle, data, args.device, bar.update) for bundle in bundles]
        differences = compare(*judged) if args.against else []
    warn(*dict.fromkeys(notice for judgement in judged for notice in judgement.notices))
    _show(bundles[0], judged[0])
    if differences:
        _show_differences(bundles[1], differences)
    return 0


def _title(bundle: "Bundle") -> str:
    return f"{bundle.name} version {bundle.version}, hash {bundle.model_hash}"


def _show(bundle: "Bundle", judgement: "Judgement") -> None:
    from batchproof.bundle.summary import score_lines

    say(_title(bundle), *score_lines(judgement.stats()))


def _show_differences(other: "Bundle", differences: list["MetricDifference"]) -> None:
    from batchproof.bundle.summary import METRICS

    head = ("", "this", "other", "difference", "95% interval", "")
    rows = [
        (
            METRICS[d.metric],
            f"{d.ours:.4f}",
            f"{d.theirs:.4f}",
            f"{d.ours - d.theirs:+.4f}",
            f"{d.low:+.4f} to {d.high:+.4f}",
            d.verdict,
        )
        for d in differences
    ]
    say(f"Against {_title(other)}:", *aligned([head, *rows]))
