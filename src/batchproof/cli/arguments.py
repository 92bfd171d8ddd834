"""Argument types and options that several commands share."""

import argparse

DEVICE_HELP = "auto, cpu, cuda or cuda:N (default: auto)"


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def sizes(text: str) -> tuple[int, ...]:
    return tuple(map(positive, text.split(",")))


def add_shape(parser: argparse.ArgumentParser) -> None:
    def shape(text: str) -> tuple[str, tuple[int, ...]]:
        name, equals, rest = text.rpartition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"expected INPUT=3,224,224, not {text!r}")
        return name, (0,) if rest == "0" else sizes(rest)

    parser.add_argument(
        "--shape",
        type=shape,
        action="append",
        default=[],
        metavar="INPUT=N,...",
        help="the shape of one row, for an input whose size is left open",
    )
