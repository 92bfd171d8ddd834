import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from batchproof.cli.arguments import DEVICE_HELP
from batchproof.errors import BatchproofError
from batchproof.options.flags import positive_int
from batchproof.terminal import warn

HELP = "Score every row of a file, in order."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="models/NAME")
    add("data", type=Path, metavar="DATA", help="a table, texts, an image or a folder of images")
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help=".csv, .tsv, .jsonl or .parquet (default: print CSV)",
    )
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy a column to the output")
    add("--top-k", type=positive_int, metavar="K", help="write only the K best classes, best first")
    add(
        "--reasons", type=positive_int, default=0, metavar="K", help="add each row's K main reasons"
    )
    add("--explain-class", metavar="CLASS", help="give reasons for it (default: the predicted one)")
    add("--prompt-name", metavar="NAME", help="put this prompt of the model before each text")
    add("--stamp", action="store_true", help="add the model's version and hash as columns")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: UTF-8)")
    add("--device", default="auto", help=DEVICE_HELP)


def run(args: argparse.Namespace) -> None:
    if find_spec("pyarrow") is None:
        raise BatchproofError("predict needs pyarrow, which the serving image leaves out.")

    from tqdm import tqdm

    from batchproof.bundle.folder import open_bundle
    from batchproof.runtime.engine import Engine
    from batchproof.score_file import Extras, score_file
    from batchproof.scorer import Scorer

    if args.explain_class is not None and not args.reasons:
        raise BatchproofError("--explain-class says what --reasons K explains. Add that.")
    bundle = open_bundle(args.model)
    engine = Engine(bundle, device=args.device, bulk=True)
    extras = Extras(
        keep=args.keep,
        top_k=args.top_k,
        reasons=args.reasons,
        explain_class=args.explain_class,
        stamp=args.stamp,
    )
    bar = tqdm(desc="Scoring", unit=" rows", unit_scale=True, leave=False, disable=None)
    with _clean_exit_on_signals(), bar:
        counts = score_file(
            Scorer(engine),
            args.data,
            args.out,
            extras,
            bar.update,
            encoding=args.encoding,
            prompt_name=args.prompt_name,
        )
    warn(*counts.notices, *engine.notes)
    for name, count in counts.unseen.items():
        warn(f"Column {name!r}: {count:,} of the rows had a category unseen in training.")
    for name, count in counts.out_of_range.items():
        warn(f"Column {name!r}: {count:,} of the rows had a number far outside training's range.")
    if counts.unsettled:
        warn(
            f"The reasons are estimates, and in {counts.unsettled:,} of the rows their order is "
            "not known to be right."
        )
    if counts.unpaired:
        warn(
            f"{counts.unpaired:,} rows were lone texts. If the model is a reranker, give it pairs."
        )
    if counts.truncated:
        warn(f"{counts.truncated:,} of the texts were cut to the model's longest length.")
    warn(
        f"Scored {counts.rows:,} rows on {engine.device} with {bundle.name} version "
        f"{bundle.version}, hash {bundle.model_hash}"
    )


@contextmanager
def _clean_exit_on_signals() -> Iterator[None]:
    """Left alone, these signals end Python at once, and the draft of the output would stay."""
    stops = []
    if threading.current_thread() is threading.main_thread():  # Only it may set handlers.
        for stop in signal.Signals:
            # One that is ignored, as under nohup, stays so.
            if stop.name in ("SIGTERM", "SIGHUP") and signal.getsignal(stop) == signal.SIG_DFL:
                stops.append(stop)
    for stop in stops:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)
