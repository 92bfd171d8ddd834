"""Dataclass fields that are also command-line flags, and the parsers of the flags' values."""

import argparse
import dataclasses
from typing import Any


def option(default: object, help: str, *, flag: str | None = None, **parsing: Any) -> Any:
    """A field, and a flag that is named after it unless `flag` says otherwise.

    `parsing` holds the keywords of argparse's `add_argument`.
    """
    metadata = {"flag": flag, "parsing": {"help": help, **parsing}}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag_of(field: dataclasses.Field[Any]) -> str:
    return field.metadata["flag"] or "--" + field.name.replace("_", "-")


def add_options(parser: argparse.ArgumentParser, options: type) -> None:
    """Add a flag for each field. One that is not given is left to the field's default."""
    for field in dataclasses.fields(options):
        parser.add_argument(
            flag_of(field), dest=field.name, default=argparse.SUPPRESS, **field.metadata["parsing"]
        )


def given_options(args: argparse.Namespace, options: type) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(options)]
    return {name: getattr(args, name) for name in names if name in args}


class ByName(argparse.Action):
    """Gathers an option's (name, value) pairs in a dict, and refuses a name that comes twice."""

    def __call__(self, parser: Any, namespace: Any, pair: Any, flag: str | None = None) -> None:
        name, value = pair
        earlier = getattr(namespace, self.dest, None) or {}
        if name in earlier:
            raise argparse.ArgumentError(self, f"is given twice for {name!r}")
        setattr(namespace, self.dest, earlier | {name: value})


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def sizes(text: str) -> tuple[int, ...]:
    return tuple(map(positive_int, text.split(",")))


def utf8_text(argument: str) -> str:
    """In an ASCII locale, Python leaves the UTF-8 of a name such as âge undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, shape = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected INPUT=3,224,224, not {text!r}")
    return name, (0,) if shape == "0" else sizes(shape)


# The keywords of `--shape`, which `export` and `verify` share.
SHAPE: dict[str, Any] = {
    "help": "the shape of one row, for an input whose size is left open",
    "type": _named_shape,
    "action": ByName,
    "metavar": "INPUT=N,...",
}
