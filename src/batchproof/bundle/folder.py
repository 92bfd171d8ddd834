"""Model folders on disk: `models/NAME/VERSION/`, written whole and never changed."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from batchproof.bundle.manifest import FORMAT, Manifest
from batchproof.bundle.stats import Stats
from batchproof.errors import BatchproofError, first_line

MANIFEST = "manifest.json"
MODEL = "model.onnx"
STATS = "stats.json"
SOURCE = "source.onnx"
NORMS = "norms.onnx"
REPORT = "report.html"
TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Bundle:
    """One version of one model."""

    path: Path
    manifest: Manifest
    held: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.path.parent.name

    @property
    def version(self) -> str:
        return self.path.name

    @property
    def model_hash(self) -> str:
        return self.manifest.files[MODEL]

    def read(self, name: str) -> bytes:
        """The bytes of one of the bundle's files, checked against the manifest's hash."""
        try:
            content = self.held.get(name) or (self.path / name).read_bytes()
        except OSError as error:
            raise BatchproofError(f"Cannot read {self.path / name}: {error.strerror}.") from error
        if sha256(content) != self.manifest.files[name]:
            raise BatchproofError(
                f"{self.path / name} does not match the hash in its manifest: it was changed or "
                "damaged after export. Restore it, or export the model again."
            )
        return content

    def check(self, skip: str = "") -> None:
        """Raise unless every file matches its hash."""
        for name in self.manifest.files.keys() - {skip}:
            self.read(name)

    def in_memory(self) -> "Bundle":
        """A copy that can be loaded where the folder does not exist."""
        return replace(self, held={name: self.read(name) for name in self.manifest.files})

    def stats(self) -> Stats:
        return msgspec.json.decode(self.read(STATS), type=Stats)


class _Header(msgspec.Struct):
    format: int


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def pretty_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


def versions(model: Path) -> list[Path]:
    """A model's version folders, oldest first."""
    if not model.is_dir():
        return []
    found = [p for p in model.iterdir() if p.name.isascii() and p.name.isdigit() and p.is_dir()]
    return sorted(found, key=lambda path: int(path.name))


def open_bundle(path: Path) -> Bundle:
    """Open `models/NAME/VERSION`, or the newest version under `models/NAME`."""
    if not (path / MANIFEST).exists() and (found := versions(path)):
        path = found[-1]
    try:
        text = (path / MANIFEST).read_bytes()
        if (version := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise BatchproofError(
                f"{path} is in bundle format {version}, and this batchproof reads up to format "
                f"{FORMAT}. Upgrade batchproof."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
        manifest.probe_rows()
    except (FileNotFoundError, NotADirectoryError):
        raise BatchproofError(
            f"There is no model at {path}: it has no {MANIFEST}. Give a folder written by "
            "`batchproof train` or `batchproof export`, such as models/NAME."
        ) from None
    except (OSError, ValueError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise BatchproofError(f"Cannot read {path / MANIFEST}: {first_line(error)}.") from error
    needed = {MODEL, STATS, TOKENIZER} if manifest.tokenizer else {MODEL, STATS}
    if not needed <= manifest.files.keys() <= needed | {SOURCE, NORMS, REPORT}:
        raise BatchproofError(f"{path / MANIFEST} does not list the files of a bundle.")
    if manifest.table and len(manifest.table.columns) != sum(s.size for s in manifest.inputs):
        raise BatchproofError(f"{path / MANIFEST} does not have a column for each input value.")
    if manifest.run_rows < 1:
        raise BatchproofError(f"{path / MANIFEST} has a run_rows below 1.")
    return Bundle(Path(os.path.abspath(path)), manifest)  # noqa: PTH100 (keeps a link's name)


def check_destination(model: Path) -> None:
    """Refuse, before any work is spent, a folder that cannot take a new version."""
    if (model / MANIFEST).exists():
        raise BatchproofError(
            f"{model} is a finished version, which is never changed. "
            f"Write to {model.parent} to add the next one."
        )
    existing = next(path for path in (model, *model.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise BatchproofError(f"Cannot write to {model}: {existing} is not a writable folder.")


def write_bundle(
    model: Path,
    manifest: Manifest,
    files: Mapping[str, bytes],
    check: Callable[[Bundle], object] = Bundle.check,
) -> Bundle:
    """Add the next version under `model`, unless `check` raises. Readers see all or none of it."""
    hashes = {name: sha256(content) for name, content in sorted(files.items())}
    manifest = msgspec.structs.replace(manifest, files=hashes)
    draft = model / f".draft-{secrets.token_hex(6)}"
    check(Bundle(draft, manifest, files))
    draft.mkdir(parents=True)
    try:
        for name, content in {**files, MANIFEST: pretty_json(manifest)}.items():
            with (draft / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        return Bundle(_publish(draft).absolute(), manifest)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path) -> Path:
    number = max((int(path.name) for path in versions(draft.parent)), default=0)
    while True:
        number += 1
        try:
            return draft.rename(draft.with_name(str(number)))
        except OSError as error:
            # A rename never replaces a folder that has files, so racing writers get a number each.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
