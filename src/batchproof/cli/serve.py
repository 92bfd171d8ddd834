import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from batchproof.cli.arguments import Parser, positive
from batchproof.errors import BatchproofError
from batchproof.serving import Settings, api_key

HELP = "Serve a folder of models over HTTP."

_PREFIX = "BATCHPROOF_"
_SECRETS = ("API_KEY", "LOG_KEY")


def add_arguments(parser: Parser) -> None:
    parser.epilog = (
        "Each option is also a variable: BATCHPROOF_MODELS, BATCHPROOF_MAX_ROWS and so on. With "
        "BATCHPROOF_API_KEY set, every route but health needs that bearer key."
    )

    def option(
        name: str, default: object, meaning: str, add: Any = parser.add_argument, **more: Any
    ) -> None:
        # argparse converts a default that is text, so a variable is checked as its flag would be.
        value = os.environ.get(_PREFIX + name.lstrip("-").replace("-", "_").upper()) or default
        meaning += "" if default in (None, "") else f" (default: {default})"
        add(name, default=value, help=meaning, **more)

    option("models", "models", "the folder of models", type=Path, nargs="?")
    option("--host", "127.0.0.1", "the address to listen on")
    option("--port", 8000, "the port; 0 picks a free one", type=_whole(65535), metavar="N")
    drain = "how long to serve on, not ready, after SIGTERM"
    option("--drain-seconds", 1, drain, type=_whole(3600), metavar="N")
    forms: dict[object, dict[str, Any]] = {  # by a setting's name or, failing that, its type
        "decision_log": {"metavar": "FOLDER"},
        "root_path": {"type": lambda text: text or "/"},  # Empty, it says that there is none.
        str: {},
        bool: {"add": parser.add_switch},
        float: {"type": _seconds, "metavar": "N"},
    }
    for field in dataclasses.fields(Settings):
        form = forms.get(type(field.default), {"type": positive, "metavar": "N"})
        flag = f"--{field.name.replace('_', '-')}"
        if field.name == "log_column":  # As a default, its variable would be added to the flags.
            parser.add_argument(flag, action="append", metavar="NAME", help=field.metadata["help"])
        else:
            option(flag, field.default, field.metadata["help"], **forms.get(field.name, form))


def run(args: argparse.Namespace) -> None:
    from batchproof_service.process.server import bind, run_server
    from batchproof_service.process.workers import run_workers

    _check_variables(args)
    if args.log_column is None:
        names = os.environ.get(f"{_PREFIX}LOG_COLUMN")
        args.log_column = names.split(",") if names else []
    settings = Settings(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    )
    with bind(args.host, args.port) as listener:
        if args.workers == 1:
            run_server(listener, args.models, settings, args.drain_seconds)
        else:
            run_workers(listener, args.models, settings, args.drain_seconds, args.workers)


def _check_variables(args: argparse.Namespace) -> None:
    """Refuse a variable that would leave the server open, or without its log, by mistake.

    Not every unknown one is a mistake: Kubernetes sets BATCHPROOF_SERVICE_HOST and others.
    """
    api_key()  # Each worker reads it too, but only this process can exit with a message.
    if os.environ.get(f"{_PREFIX}DECISION_LOG") == "" and not args.decision_log:
        raise BatchproofError(f"{_PREFIX}DECISION_LOG is empty. Give it a folder, or unset it.")
    known = [*_SECRETS, *(name.upper() for name in vars(args) if name != "run")]
    for name in (x.removeprefix(_PREFIX) for x in os.environ if x.startswith(_PREFIX)):
        if name not in known and (close := get_close_matches(name.upper(), known, 1, cutoff=0.8)):
            raise BatchproofError(
                f"{_PREFIX}{name} is not a variable that is read. Is it {_PREFIX}{close[0]}?"
            )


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
