"""What both formats produce."""

from collections.abc import Callable
from dataclasses import dataclass

from batchproof.tensors import Tensors

Header = tuple[bytes, bytes]
Reply = tuple[bytes, list[Header]]

JSON: Header = (b"content-type", b"application/json")


@dataclass(slots=True)
class Call:
    """A checked request: its rows, and how to write the answer to them."""

    inputs: Tensors
    reply: Callable[[Tensors], Reply]
    # If set, only this many rows are the client's. For each, equally many made-up ones follow.
    real: int | None = None
