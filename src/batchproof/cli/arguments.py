"""The parser that the commands share."""

import argparse
from collections.abc import Callable
from typing import Any

DEVICE_HELP = "auto, cpu, cuda or cuda:N (default: auto)"
_SWITCH_VALUES = {"true": True, "1": True, "false": False, "0": False}


class Parser(argparse.ArgumentParser):
    """A command's parser. Unlike argparse's own, it drops nothing that it is given.

    `add_arguments` is called only if this command is chosen, so the others import nothing.
    """

    def __init__(self, add_arguments: Callable[["Parser"], None], **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _StoreOnce)
        self._add_arguments = add_arguments
        self.given: dict[str, Any] = {}  # the values so far, by destination
        self._switches: set[str] = set()

    def add_switch(self, name: str, **options: Any) -> None:
        """An option that means true on its own, and may be followed by true or false."""
        self._switches.add(name)
        self.add_argument(name, type=_switch, nargs="?", metavar="true|false", **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._add_arguments(self)
        # argparse would take any word after a switch for its value, even the name of a folder.
        words = list(args)
        for place, word in enumerate(words):
            following = words[place + 1] if place + 1 < len(words) else ""
            if word in self._switches and following.lower() not in _SWITCH_VALUES:
                words[place] = f"{word}=true"
        return super().parse_known_args(words, namespace)


class _StoreOnce(argparse.Action):
    """argparse's `store` keeps the last of several values, and says nothing."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if value == "":  # which is what a shell makes of a variable that is not set
            raise argparse.ArgumentError(self, "is empty. Give it a value, or leave it out")
        if parser.given.setdefault(self.dest, value) != value:
            raise argparse.ArgumentError(self, "is given twice, and takes one value")
        setattr(namespace, self.dest, value)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_VALUES:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return _SWITCH_VALUES[text.lower()]
