"""The `batchproof` command. Each subcommand imports its work only when it runs."""

import argparse
from collections.abc import Sequence

from batchproof import __version__
from batchproof.cli import (
    demo,
    evaluate,
    export,
    forget,
    inspect,
    predict,
    promote,
    replay,
    serve,
    train,
    verify,
)
from batchproof.cli.arguments import Parser
from batchproof.errors import BatchproofError, ParityError
from batchproof.runtime.cores import limit_library_threads
from batchproof.terminal import warn

_COMMANDS = (
    demo,
    train,
    export,
    inspect,
    predict,
    evaluate,
    verify,
    serve,
    promote,
    replay,
    forget,
)

_DIFFERENT = 1
_BAD_INPUT = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    limit_library_threads()
    parser = argparse.ArgumentParser(
        prog="batchproof",
        description="Train, export and serve networks whose answers do not depend on the batch.",
    )
    parser.add_argument("--version", action="version", version=f"batchproof {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(
            name, help=command.HELP, description=command.HELP, add_arguments=command.add_arguments
        )
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args) or 0)
    except ParityError as error:
        warn(f"error: {error.args[0]}", *error.args[1:])
        return _DIFFERENT
    except BatchproofError as error:
        warn(f"error: {error}")
    except BrokenPipeError:
        return _BROKEN_PIPE
    except OSError as error:
        warn(f"error: {error.strerror}: {error.filename}" if error.filename else f"error: {error}")
    except MemoryError:
        warn("error: There is not enough memory for this.")
    except KeyboardInterrupt:
        return _INTERRUPTED
    return _BAD_INPUT
