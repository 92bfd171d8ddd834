"""Models that take image files. The graph's one input holds each file's pixels."""

import base64
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from PIL import Image

from batchproof.bundle.manifest import ImageRecipe, Probe, TensorSpec
from batchproof.errors import InputError, brief
from batchproof.schema.nested import LISTS, to_tensor
from batchproof.schema.pixels import made_up_files, read_pixels
from batchproof.schema.tensor_input import TensorInput
from batchproof.schema.values import PLAIN, Cells, Notation
from batchproof.serving import MOST_PIXELS
from batchproof.tensors import Array, Tensors

# What callers name the file, and what the graph names its input.
IMAGE, PIXELS = "image", "pixels"
B64 = "b64"


class ImageInput(TensorInput):
    def __init__(self, recipe: ImageRecipe) -> None:
        super().__init__([TensorSpec(PIXELS, "uint8", recipe.shape)])
        self.recipe = recipe
        self.most_pixels: float = MOST_PIXELS  # in a file

    def encode(self, rows: Any) -> Tensors:
        if isinstance(rows, Mapping) and PIXELS in rows:
            return super().encode(rows)
        return self.encode_rows(image_rows(rows))

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        """Each row is a path, a file's bytes, `{"b64": ...}` or a Pillow image."""
        pixels = np.empty((len(rows), *self.recipe.shape), np.uint8)
        for index, row in enumerate(rows):
            try:
                pixels[index] = self._pixels(row)
            except InputError as error:
                where = f"{row}: " if isinstance(row, os.PathLike) else ""
                raise InputError(where + error.problem, index) from None
        return {PIXELS: pixels}

    def encode_columns(
        self, columns: Mapping[Any, Cells], notation: Notation = PLAIN, *, trimmed: bool = False
    ) -> Tensors:
        if list(columns) != [PIXELS]:
            raise InputError(f"The model takes images, not the columns {brief(list(columns))}.")
        return {PIXELS: to_tensor(columns[PIXELS], self.inputs[0])}

    def with_probe(self, probe: Probe) -> Probe:
        """The probe with some files, and the digest of the pixels that they have here."""
        files = tuple(made_up_files())
        return structs.replace(probe, images=files, pixels=self._digest(files))

    def passes(self, probe: Probe) -> bool:
        return bool(probe.images) and self._digest(probe.images) == probe.pixels

    def _digest(self, files: Sequence[bytes]) -> str:
        pixels = (read_pixels(file, self.recipe, MOST_PIXELS).tobytes() for file in files)
        return hashlib.sha256(b"".join(pixels)).hexdigest()

    def _pixels(self, row: Any) -> Array:
        if isinstance(row, Mapping) and list(row) == [PIXELS]:  # as `decode` gives them
            return np.asarray(to_tensor([row[PIXELS]], self.inputs[0])[0])
        if isinstance(row, Mapping) and list(row) == [IMAGE]:
            row = row[IMAGE]
        return read_pixels(_file(row), self.recipe, self.most_pixels)


def image_rows(given: Any) -> list[Any]:
    """A list from one image, several, or a table's only column.

    Only here is a text taken for a path, and a server's rows never come this way.
    """
    if hasattr(given, "columns"):
        given = {name: list(given[name]) for name in given.columns}
    if isinstance(given, Mapping) and [isinstance(x, LISTS) for x in given.values()] == [True]:
        (given,) = given.values()
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        given = [given]
    return [Path(row) if isinstance(row, str) else row for row in given]


def _file(row: Any) -> bytes | Image.Image:
    if isinstance(row, Image.Image):
        return row
    if isinstance(row, bytes | bytearray | memoryview):
        return bytes(row)
    if isinstance(row, os.PathLike):
        try:
            return Path(row).read_bytes()
        except OSError as error:
            raise InputError(f"{error.strerror}.") from None
    if isinstance(row, Mapping) and list(row) == [B64] and isinstance(row[B64], str):
        try:  # Many tools break base64 into lines.
            return base64.b64decode(row[B64].replace("\n", "").replace("\r", ""), validate=True)
        except ValueError:
            raise InputError(f"{brief(row[B64][:50])} is not a file in base64.") from None
    if isinstance(row, np.ndarray):
        raise InputError("Expected an image, not an array. Pass Image.fromarray(array).")
    raise InputError(
        'Expected an image file as {"b64": "..."}, with no other key. No URL is fetched. In '
        "Python, a path, bytes or a Pillow image will do too."
    )
