"""An image file, or a folder of them, as a table with one column that names each file."""

import os
from collections.abc import Iterator
from pathlib import Path

from batchproof.errors import BatchproofError, InputError, counted
from batchproof.schema.image_input import ImageInput
from batchproof.tables.chunk import Chunk
from batchproof.tensors import Tensors
from batchproof.terminal import printable

FILE = "file"
_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp")
_FILES_PER_CHUNK = 16


def read_images(path: Path, schema: ImageInput) -> Iterator[tuple[Chunk, Tensors]]:
    files, notices = image_files(path)
    root = path if path.is_dir() else path.parent
    names = [printable(file.relative_to(root).as_posix()) for file in files]
    for chunk in Chunk(path.name, {FILE: names}, notices=notices).split(_FILES_PER_CHUNK):
        try:
            inputs = schema.encode_rows(files[chunk.start : chunk.start + len(chunk)])
        except InputError as error:
            raise BatchproofError(f"Cannot read {error.problem}") from None
        yield chunk, inputs


def image_files(path: Path) -> tuple[list[Path], list[str]]:
    """The images in a folder and its subfolders, sorted, and a notice of the other files."""
    if not path.is_dir():
        return [path], []
    found = sorted(_visible_files(path))
    files = [file for file in found if file.suffix.lower() in _ENDINGS]
    others = [file for file in found if file.suffix.lower() not in _ENDINGS]
    if not files:
        raise BatchproofError(f"{path} has no file that ends in .jpg, .jpeg, .png or .webp.")
    if not others:
        return files, []
    left_out = f"Left out {counted(len(others), 'file')} not named as JPEG, PNG or WebP"
    return files, [f"{left_out}, such as {others[0].relative_to(path)}."]


def _visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise BatchproofError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = [name for name in folders if Path(parent, name).is_symlink()]  # are not entered
        yield from (Path(parent, name) for name in (*files, *links) if not name.startswith("."))
