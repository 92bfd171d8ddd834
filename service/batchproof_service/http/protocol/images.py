"""Image files in a request. They stay encoded until the request has room for their pixels."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from batchproof.errors import InputError, brief
from batchproof.schema.image_input import B64, IMAGE
from batchproof.serving import TEXT, Settings
from batchproof.tensors import Tensors, join
from batchproof_service.errors import HttpError, UnavailableError
from batchproof_service.http.protocol.call import Call
from batchproof_service.http.protocol.decoding import decode_as
from batchproof_service.http.protocol.rows import check_row_count
from batchproof_service.http.protocol.structure import LongList
from batchproof_service.models.served import ServedModel


def check_image_count(count: int, model: ServedModel, settings: Settings) -> int:
    """A small file has as many pixels as a large one, once both are resized."""
    most = max(1, settings.max_body_bytes // model.manifest.inputs[0].row_bytes)
    if check_row_count(count, settings) > most:
        raise HttpError(413, f"The request has {count:,} images. Send at most {most:,} at a time.")
    return count


def count_images(datatype: str, shape: list[int]) -> int:
    if datatype != TEXT or not shape or shape[1:] not in ([], [1]):
        raise InputError(
            f"Input {IMAGE!r} takes {TEXT} in the shape [-1], with a file in each element, and was "
            f"sent as {brief(datatype)} in the shape {brief(shape)}."
        )
    return shape[0]


def files_from_json(data: list[Any] | LongList, count: int) -> list[Any]:
    """Each element is a file in base64, bare or in a list of its own."""
    if len(data) != count:
        raise InputError(f"The shape of {IMAGE!r} says {count} files, and it has {len(data)}.")
    items = decode_as(data.text, list[str | tuple[str]]) if isinstance(data, LongList) else data
    bare = (x[0] if isinstance(x, list | tuple) and len(x) == 1 else x for x in items)
    return [{B64: item} for item in bare]


def files_from_bytes(binary: memoryview, size: int, count: int) -> list[bytes]:
    """Each follows its length, which takes four bytes."""
    files, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(binary[end:start], "little")
        files.append(bytes(binary[start:end]))
    if not end == size == len(binary):
        raise InputError(
            f"The shape of {IMAGE!r} says {count} files, and the {len(binary)} bytes after the "
            "header do not hold that many, each after its length in four bytes."
        )
    return files


async def decode_images(
    call: Call,
    in_thread: Callable[[Callable[[], Tensors]], Awaitable[Tensors]],
    check_wait: Callable[[], None],
) -> None:
    """One at a time, so that requests take turns, and one whose client has left stops."""

    def decode(index: int) -> Tensors:
        if index == 0:
            check_wait()
        try:
            return call.encode([call.values[index]])
        except InputError as error:
            raise error.shifted(index) from None
        except MemoryError:
            raise UnavailableError("The server has too little memory for this image.") from None

    parts = [await in_thread(partial(decode, index)) for index in range(len(call.values))]
    call.values, call.encode = parts, join
