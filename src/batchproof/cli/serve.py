import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchproof.cli.arguments import positive
from batchproof.serving import Settings

HELP = "Serve a folder of models over HTTP."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each option is also a variable: BATCHPROOF_MODELS, BATCHPROOF_MAX_ROWS and so on. With "
        "BATCHPROOF_API_KEY set, every route but health needs that bearer key."
    )

    def option(
        name: str, kind: Callable[[str], Any], default: object, meaning: str, **more: Any
    ) -> None:
        # argparse converts a default that is text, so a variable is checked as its flag would be.
        value = (
            os.environ.get(f"BATCHPROOF_{name.lstrip('-').replace('-', '_').upper()}") or default
        )
        meaning += "" if default in (None, "") else f" (default: {default})"
        parser.add_argument(name, type=kind, default=value, help=meaning, **more)

    option("models", Path, "models", "the folder of models", nargs="?")
    option("--host", str, "127.0.0.1", "the address to listen on")
    option("--port", _whole(65535), 8000, "the port; 0 picks a free one", metavar="N")
    option(
        "--drain-seconds",
        _whole(3600),
        1,
        "how long to serve on, not ready, after SIGTERM",
        metavar="N",
    )
    kinds: dict[type, Callable[[str], Any]] = {str: str, float: _seconds, bool: _switch}
    for field in dataclasses.fields(Settings):
        kind = kinds.get(type(field.default), positive)
        more = {"nargs": "?", "const": True, "metavar": "true|false"} if kind is _switch else {}
        more = more or ({} if kind is str else {"metavar": "N"})
        more = {"metavar": "FOLDER"} if field.name == "decision_log" else more
        option(
            f"--{field.name.replace('_', '-')}", kind, field.default, field.metadata["help"], **more
        )


def run(args: argparse.Namespace) -> None:
    from batchproof_service.process.server import bind, run_server
    from batchproof_service.process.workers import run_workers

    settings = Settings(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    )
    with bind(args.host, args.port) as listener:
        if args.workers == 1:
            run_server(listener, args.models, settings, args.drain_seconds)
        else:
            run_workers(listener, args.models, settings, args.drain_seconds, args.workers)


def _whole(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) > most:
            raise argparse.ArgumentTypeError(f"expected a whole number up to {most}, not {text!r}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return float(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "0", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("1", "true")
