import argparse
from pathlib import Path

from batchproof.cli.arguments import DEVICE_HELP
from batchproof.terminal import aligned, say, warn

HELP = "Judge a model on a labelled file, alone or against another."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="models/NAME")
    add("data", type=Path, metavar="DATA", help="the model's columns, and the true answers")
    add("--against", type=Path, metavar="models/OTHER", help="give the difference from this model")
    add("--target", metavar="COLUMN", help="default: the one that the model was trained on")
    add("--weight", metavar="COLUMN", help="how much each row counts")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: UTF-8)")
    add("--device", default="auto", help=DEVICE_HELP)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from batchproof.bundle.folder import open_bundle
    from batchproof.bundle.stats import Stats
    from batchproof.bundle.summary import METRICS, score_lines
    from batchproof_training.evaluation.judgement import compare, evaluate, target_of
    from batchproof_training.evaluation.labelled import Labelled

    bundles = [open_bundle(path) for path in (args.model, args.against) if path]
    target = args.target or target_of(*bundles)
    data = Labelled(path=args.data, target=target, weight=args.weight, encoding=args.encoding)
    with tqdm(desc="Scoring", unit=" rows", unit_scale=True, leave=False, disable=None) as bar:
        judged = [evaluate(bundle, data, args.device, bar.update) for bundle in bundles]
        differences = compare(*judged) if args.against else []
    warn(*dict.fromkeys(notice for judgement in judged for notice in judgement.notices))

    titles = [f"{b.name} version {b.version}, hash {b.model_hash}" for b in bundles]
    score = judged[0].score()
    say(titles[0], *score_lines(Stats(scores=(score,))))
    if score.pr_auc is not None and judged[0].rare is not None:
        say(f"PR-AUC is that of the class {judged[0].rare!r}.")
    if differences:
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
        say(f"Against {titles[1]}:", *aligned([head, *rows]))
