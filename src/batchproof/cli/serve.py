import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from batchproof.cli.arguments import Parser
from batchproof.errors import BatchproofError
from batchproof.options.flags import positive_int
from batchproof.serving import Settings, api_key

HELP = "Serve a folder of models over HTTP."

_PREFIX = "BATCHPROOF_"
_SECRETS = ("API_KEY", "LOG_KEY")


def add_arguments(parser: Parser) -> None:
    parser.epilog = (
        "Each option is also a variable: BATCHPROOF_MODELS, BATCHPROOF_MAX_ROWS and so on. With "
        "BATCHPROOF_API_KEY set, every route but health needs that bearer key."
    )

    _add(parser, "models", "models", "the folder of models", type=Path, nargs="?")
    _add(parser, "--host", "127.0.0.1", "the address to listen on")
    _add(parser, "--port", 8000, "the port; 0 picks a free one", type=_up_to(65535), metavar="N")
    drain = "how long to serve on, not ready, after SIGTERM"
    _add(parser, "--drain-seconds", 1, drain, type=_up_to(3600), metavar="N")
    for field in dataclasses.fields(Settings):
        flag, help = "--" + field.name.replace("_", "-"), field.metadata["help"]
        if field.name == "log_column":  # As a default, its variable would be added to the flags.
            parser.add_argument(flag, action="append", metavar="NAME", help=help)
        else:
            _add(parser, flag, field.default, help, **_parsing(field))


def _add(parser: Parser, name: str, default: object, help: str, **parsing: Any) -> None:
    """Add an argument whose environment variable, if it is set, replaces its default."""
    if default not in (None, ""):
        help += f" (default: {default})"
    # argparse converts a default that is text, so a variable is checked as its flag would be.
    variable = _PREFIX + name.lstrip("-").replace("-", "_").upper()
    add = parser.add_switch if isinstance(default, bool) else parser.add_argument
    add(name, default=os.environ.get(variable) or default, help=help, **parsing)


def _parsing(setting: dataclasses.Field[Any]) -> dict[str, Any]:
    """The keywords of `add_argument`. Most follow from the type of the setting's default."""
    if setting.name == "decision_log":
        return {"metavar": "FOLDER"}
    if setting.name == "root_path":
        return {"type": lambda text: text or "/"}  # An empty one says that there is none.
    if isinstance(setting.default, bool | str):
        return {}
    if isinstance(setting.default, float):
        return {"type": _seconds, "metavar": "N"}
    return {"type": positive_int, "metavar": "N"}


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
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX)
        if not variable.startswith(_PREFIX) or name in known:
            continue
        if close := get_close_matches(name.upper(), known, 1, cutoff=0.8):
            raise BatchproofError(
                f"{variable} is not a variable that is read. Is it {_PREFIX}{close[0]}?"
            )


def _up_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) > most:
            raise argparse.ArgumentTypeError(f"expected a whole number up to {most}, not {text!r}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return float(text)
