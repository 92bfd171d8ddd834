"""The text of a file, through any compression, in the encoding that the user names."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from batchproof.errors import BatchproofError, brief

# By a file's first bytes, since its name may not tell.
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_ZIP = rb"PK(\x03\x04|\x05\x06)"
_NOT_TEXT = {
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it first",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Extract the table first",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Extract the table first",
    rb"PAR1[\x15\0]": "a Parquet file. It must end in .parquet, outside any archive",
    rb"\xd0\xcf\x11\xe0": "an Excel file. It must end in .xls, outside any archive",
    _ZIP: "an archive or a spreadsheet inside another archive. Extract it first",
}
_HEAD_BYTES = 512


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    @property
    def suffix(self) -> str:
        """That of the file inside, if this one is compressed."""
        name = self.path.name
        if self._starts_with(_ZIP):
            with zipfile.ZipFile(self.path) as archive:
                name = self._only_member(archive)
        return PurePath(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix

    @contextmanager
    def open(self, newline: str = "") -> Iterator[IO[str]]:
        with self._open_bytes() as file:
            head = file.peek(_HEAD_BYTES)
            for start, what in _NOT_TEXT.items():
                if re.match(start, head):
                    raise BatchproofError(f"{self.path} is {what}.")
            try:
                with io.TextIOWrapper(file, self._codec(), newline=newline) as text:
                    yield text
            except LookupError as error:
                if type(error) is not LookupError:  # A KeyError is not about the encoding.
                    raise
                raise BatchproofError(
                    f"{brief(self.encoding)} is not a text encoding. Try cp1252 or utf-16."
                ) from None
            except UnicodeError:
                raise BatchproofError(
                    f"{self.path} is not {self.encoding or 'UTF-8'} text. Save it as CSV UTF-8, "
                    "or name its encoding, as in --encoding cp1252 or --encoding utf-16."
                ) from None

    def _codec(self) -> str:
        name = codecs.lookup(self.encoding or "utf-8").name
        return "utf-8-sig" if name == "utf-8" else name

    def _open_bytes(self) -> Any:
        if self._starts_with(_ZIP):
            with zipfile.ZipFile(self.path) as archive:
                try:
                    return archive.open(self._only_member(archive))
                except RuntimeError as error:  # a password, or a method that Python lacks
                    raise BatchproofError(
                        f"{self.path} is a zip archive that is locked, or packed in a rare way. "
                        "Extract the table first."
                    ) from error
        for start, decompress in _DECOMPRESSORS.items():
            if self._starts_with(start):
                return decompress(self.path, "rb")
        return self.path.open("rb")

    def _starts_with(self, pattern: bytes) -> bool:
        with self.path.open("rb") as file:
            return bool(re.match(pattern, file.read(_HEAD_BYTES)))

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        # Folders do not count, nor do the hidden files that macOS adds.
        names = [n for n in archive.namelist() if not re.search(r"/$|(^|/)\.[^/]*$", n)]
        if "xl/workbook.xml" in names:
            raise BatchproofError(f"{self.path} is an Excel file. It must end in .xlsx.")
        if len(names) != 1:
            listed = ": " + ", ".join(map(brief, names[:5])) if names else ""
            if len(names) > 5:
                listed += ", ..."
            raise BatchproofError(
                f"{self.path} is a zip archive of {len(names)} files, not of one table{listed}. "
                "Extract the table first."
            )
        return names[0]
