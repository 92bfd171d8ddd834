"""What every wire format makes of a request: its rows, and how to write their answer."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import counted
from batchproof.serving import Settings
from batchproof.tensors import Tensors, join, row_lengths
from batchproof_service.errors import HttpError
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Run
from batchproof_service.models.served import ServedModel

Header = tuple[bytes, bytes]
Headers = dict[bytes, bytes]
Reply = tuple[bytes, list[Header]]

JSON: Header = (b"content-type", b"application/json")
# A longer list is written in parts. As Python's numbers it would be larger than its text, and one
# call would hold the interpreter throughout.
VALUES_AT_ONCE = 2**15
NUMBER_BYTES = len("-1.1754943508222875e-38,")

_MODEL_PATHS = ("{name}", "{name}/versions/{version}")

to_json = msgspec.json.Encoder().encode


class Call(msgspec.Struct, eq=False):
    """A decoded request. `encode` makes checked tensors of its `values`, or of many calls'."""

    info: RequestInfo
    values: list[Any]
    encode: Callable[[list[Any]], Tensors]
    model: ServedModel
    has_files: bool = False  # whether its `values` are images that are still to be decoded

    def has_only_arrays(self) -> bool:
        """Whether `values` is one array or run of bytes for each input, and no Python numbers."""
        inputs = self.values[0]
        if len(self.values) > 1 or not isinstance(inputs, dict):
            return False
        return all(isinstance(x, np.ndarray | memoryview) for x in inputs.values())

    def tensors(self) -> Tensors:
        """Encode this call's values now, and apart from any other's."""
        inputs = self.encode(self.values)
        self.values, self.encode = [inputs], join
        return inputs

    def reply(self, run: Run, rows: slice) -> Reply:
        raise NotImplementedError

    def row_bytes(self, outputs: list[TensorSpec]) -> int:
        """About the most that a row with these outputs adds to the answer."""
        raise NotImplementedError

    def answer_bytes(self, settings: Settings) -> int:
        """What the answer will take, or its tensors if they take more. Too much is refused."""
        manifest, rows = self.model.manifest, self.info.rows
        most = settings.max_answer_bytes
        if manifest.length:
            lengths = row_lengths(self.tensors(), manifest.open_inputs).tolist()
            sizes = {
                length: self._most_bytes([spec.at(length) for spec in manifest.outputs])
                for length in set(lengths)
            }
            totals = list(accumulate(sizes[length] for length in lengths))
            total, fit = totals[-1], bisect_right(totals, most)
        else:
            each = self._most_bytes(list(manifest.outputs)) or 1
            total, fit = rows * each, most // each
        if total > most:
            remedy = (
                f"Send at most {fit:,} of them at a time" if fit else "Raise --max-answer-bytes"
            )
            raise HttpError(
                413,
                f"The answer to {counted(rows, 'row')} could take {total:,} bytes, over the "
                f"server's limit of {most:,}. {remedy}.",
            )
        return total

    def _most_bytes(self, outputs: list[TensorSpec]) -> int:
        return max(self.row_bytes(outputs), sum(spec.row_bytes for spec in outputs))


def json_bytes(spec: TensorSpec) -> int:
    """The most that one row of an output takes as nested lists."""
    value = max((len(to_json(label)) + 1 for label in spec.labels), default=NUMBER_BYTES)
    lists = sum(math.prod(spec.shape[:axis]) for axis in range(len(spec.shape)))
    return spec.size * value + 2 * lists + len(spec.name) + 4


def long_list(parts: Iterable[list[Any]]) -> Any:
    """One list in JSON, from parts that exist one at a time."""
    text = bytearray(b"[")
    for part in parts:
        text += memoryview(to_json(part))[1:]
        text[-1] = ord(",")
    text[-1] = ord("]")
    return msgspec.Raw(text)


@dataclass(frozen=True)
class Route:
    """A path that runs a model. With no `MODEL` in it, the body's field `model` names one."""

    path: str
    summary: str
    parse: Callable[..., Call]
    request: type
    response: type
    word_error: Callable[[HttpError], Any] = str
    slow: bool = False  # whether a small body can take long to parse, and so needs a thread

    @property
    def templates(self) -> list[str]:
        return list(dict.fromkeys(self.path.replace("MODEL", model) for model in _MODEL_PATHS))
