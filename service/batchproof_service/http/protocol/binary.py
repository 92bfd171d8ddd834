"""One tensor from its bytes, as the extension for binary tensors lays them out."""

from collections.abc import Iterator

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import InputError
from batchproof.schema.values import LONGEST_CELL

_TEXTS_AT_ONCE = 2**14
_LONGEST_TEXT = 4 * LONGEST_CELL  # UTF-8 takes up to four bytes for a character.


def numbers_from_bytes(binary: memoryview, size: int, rows: int, spec: TensorSpec) -> memoryview:
    if not size == rows * spec.row_bytes <= len(binary):
        raise InputError(
            f"The shape of {spec.name!r} says {rows * spec.row_bytes} bytes, its binary_data_size "
            f"says {size}, and {len(binary)} are left in the body."
        )
    return binary[:size]


def texts_from_bytes(
    binary: memoryview, size: int, rows: int, spec: TensorSpec
) -> Iterator[list[str]]:
    """The texts in batches of whole rows. Each follows its length, which takes four bytes."""
    end, count = 0, rows * spec.size
    mismatch = (
        f"The shape of {spec.name!r} says {count} texts, and its {size} bytes do not hold "
        "that many, each after its length in four bytes."
    )
    if not 4 * count <= size <= len(binary):
        raise InputError(mismatch)
    step = max(_TEXTS_AT_ONCE // spec.size, 1) * spec.size
    for first in range(0, count, step):
        texts: list[str] = []
        for index in range(first, min(first + step, count)):
            start = end + 4
            end = start + int.from_bytes(binary[end:start], "little")
            if end > size or (index == count - 1 and end < size):
                raise InputError(mismatch)
            if end - start > _LONGEST_TEXT:
                raise InputError(
                    f"A text of {spec.name!r} has {end - start:,} bytes, and a cell may have "
                    f"{LONGEST_CELL:,} characters.",
                    len(texts) // spec.size,
                )
            try:
                texts.append(str(binary[start:end], "utf-8"))
            except UnicodeDecodeError:
                row = len(texts) // spec.size
                raise InputError(f"A text of {spec.name!r} is not UTF-8.", row) from None
        yield texts
