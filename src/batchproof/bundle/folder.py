"""Model folders on disk: `models/NAME/VERSION/`, written whole and never changed."""

import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from batchproof.bundle.disk import pretty_json, write_durably
from batchproof.bundle.history import (
    HISTORY,
    History,
    Promotion,
    Written,
    account,
    history_lock,
    now,
    read_history,
    save_history,
)
from batchproof.bundle.manifest import FORMAT, Manifest
from batchproof.bundle.stats import Stats
from batchproof.errors import BatchproofError, brief, first_line

MANIFEST = "manifest.json"
MODEL = "model.onnx"
STATS = "stats.json"
SOURCE = "source.onnx"
NORMS = "norms.onnx"
REPORT = "report.html"
TOKENIZER = "tokenizer.json"
REASONS = "reasons.msgpack"

# An empty file that a promotion leaves beside the versions, and inside those that it passed over.
# A copy that still lacks its history is known by it. Its name sorts before any other file's.
PROMOTED = ".promoted"

_HASH = re.compile(r"[0-9a-fA-F]{8,64}")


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


class _Listing(msgspec.Struct):
    files: dict[str, str]


class _AfterPromotion(msgspec.Struct):
    """A key of `manifest.json` that is about the model's folder, and so is not in `Manifest`."""

    after_promotion: bool = False


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def versions(model: Path) -> list[Path]:
    """A model's version folders, oldest first."""
    if not model.is_dir():
        return []
    found = [p for p in model.iterdir() if p.name.isascii() and p.name.isdigit() and p.is_dir()]
    return sorted(found, key=lambda path: int(path.name))


def stated_hash(version: Path) -> str | None:
    """The hash that a version's manifest gives, if it can be read. No file is checked."""
    try:
        return msgspec.json.decode((version / MANIFEST).read_bytes(), type=_Listing).files[MODEL]
    except (OSError, ValueError, KeyError, RecursionError, msgspec.DecodeError):
        return None


def version_hashes(model: Path) -> dict[str, str | None]:
    return {path.name: stated_hash(path) for path in versions(model)}


def full_history(model: Path) -> History:
    """The stored history, and the versions it lacks: those copied in, or older than it is."""
    paths, history = versions(model), read_history(model)
    known = {record.version for record in history.written}
    return history.with_written(*(_found(path) for path in paths if path.name not in known))


def _found(version: Path) -> Written:
    dated = version / MANIFEST if (version / MANIFEST).exists() else version
    time = datetime.fromtimestamp(int(dated.stat().st_mtime), UTC)
    return Written(version.name, stated_hash(version), time, found=True)


def open_bundle(path: Path) -> Bundle:
    """Open `models/NAME/VERSION`, `models/NAME/HASH`, or the version that `models/NAME` serves.

    That is the promoted version, or the newest if none ever was.
    """
    if (path / MANIFEST).exists():
        return _open(path)
    if is_hash(path.name) and not path.exists() and versions(path.parent):
        return open_version(path.parent, path.name)
    # In this order, a version written after a promotion is never seen without the promotion.
    found, history = versions(path), checked_history(path)
    promoted = history.promoted
    if promoted is None:
        newest = _open(found[-1] if found else path)
        check_needs_no_promotion(newest.path, history)
        return newest
    version = path / promoted.version
    if not version.is_dir():
        raise BatchproofError(broken_promotion(path, promoted, "is missing"))
    bundle = _open(version)
    if bundle.model_hash != promoted.hash:
        raise BatchproofError(broken_promotion(path, promoted, "holds another model"))
    return bundle


def checked_history(model: Path, *, had_promotion: bool = False) -> History:
    """The history, which raises if it has lost a promotion: the newest version must not serve."""
    had_promotion = had_promotion or (model / PROMOTED).exists()
    history = read_history(model)
    if had_promotion and not history.promoted:
        raise _promotion_lost(model)
    return history


def check_needs_no_promotion(version: Path, history: History) -> None:
    """Raise if a version was copied here from a promoted model, ahead of that model's history."""
    if any(record.version == version.name and not record.found for record in history.written):
        return
    try:
        stated = msgspec.json.decode((version / MANIFEST).read_bytes(), type=_AfterPromotion)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return  # It has changed since it was opened, and will be looked at again.
    if stated.after_promotion or (version / PROMOTED).exists():
        raise _promotion_lost(version.parent)


def _promotion_lost(model: Path) -> BatchproofError:
    return BatchproofError(
        f"This model has had a promotion, and {model / HISTORY} no longer records one. If the "
        "folder is being copied, wait for that. Otherwise restore the file, or choose a version "
        "with `batchproof promote`."
    )


def broken_promotion(model: Path, promoted: Promotion, fault: str) -> str:
    return (
        f"{model / promoted.version} was promoted with the hash {promoted.hash}, and now {fault}. "
        "Restore it, or choose another version with `batchproof promote`."
    )


def open_version(model: Path, wanted: str) -> Bundle:
    """Open the version with this number or hash. `wanted` is looked up, never joined to a path."""
    try:
        promoted = read_history(model).promoted
    except BatchproofError:
        promoted = None  # It only chooses among copies of one model.
    hashes, name = version_hashes(model), model.absolute().name
    return _open(model / name_version(name, wanted, hashes, promoted.version if promoted else None))


def _open(path: Path) -> Bundle:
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
    if not needed <= manifest.files.keys() <= needed | {SOURCE, NORMS, REPORT, REASONS}:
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
    read_history(model)


def replaced_at_once(model: Path) -> Bundle | None:
    """The version in service, if a new one would take its place with no promotion."""
    if read_history(model).promoted or (model / PROMOTED).exists():
        return None
    for version in reversed(versions(model)):
        with suppress(BatchproofError):  # A server passes over a broken version too.
            bundle = _open(version)
            bundle.check()
            return bundle
    return None


def with_hashes(manifest: Manifest, files: Mapping[str, bytes]) -> Manifest:
    hashes = {name: sha256(content) for name, content in sorted(files.items())}
    return msgspec.structs.replace(manifest, files=hashes)


def write_bundle(model: Path, manifest: Manifest, files: Mapping[str, bytes]) -> Bundle:
    """Add the next version under `model`. Readers see all or none of it."""
    manifest = with_hashes(manifest, files)
    draft = model / f".draft-{secrets.token_hex(6)}"
    draft.mkdir(parents=True)
    try:
        for name, content in files.items():
            write_durably(draft / name, content)
        return Bundle(_publish(draft, manifest).absolute(), manifest)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, manifest: Manifest) -> Path:
    """A number is on record before its folder exists, so a kill can skip one but not repeat it."""
    model, model_hash = draft.parent, manifest.files[MODEL]
    with history_lock(model):
        history, stored = full_history(model), msgspec.to_builtins(manifest)
        if history.promoted:  # In the manifest, since no copy of a version can load without that.
            stored |= msgspec.to_builtins(_AfterPromotion(after_promotion=True))
        write_durably(draft / MANIFEST, pretty_json(stored))
        number = history.last_number
        while True:
            number += 1
            save_history(model, history.with_written(Written(str(number), model_hash, now())))
            try:
                return draft.rename(model / str(number))
            except OSError as error:
                # Something that takes no lock has the name. A rename never replaces its files.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise


def is_hash(wanted: str) -> bool:
    return _HASH.fullmatch(wanted) is not None


def has_hash(model_hash: str | None, wanted: str) -> bool:
    return model_hash is not None and model_hash.startswith(wanted.lower())


def name_version(
    model: str, wanted: str, hashes: Mapping[str, str | None], preferred: str | None
) -> str:
    """The key of `hashes`, which has each version's hash, oldest first, that `wanted` names.

    The same data gives the same model, so versions may share a hash. It then names `preferred`
    if that is one of them, or else the newest.
    """
    if wanted in hashes:
        return wanted
    if not is_hash(wanted):
        hint = "" if wanted.isdigit() else " Give a number, or at least 8 hex digits of a hash."
        raise BatchproofError(f"Model {model!r} has no version {brief(wanted)}.{hint}")
    matches = [number for number, known in hashes.items() if has_hash(known, wanted)]
    if not matches:
        raise BatchproofError(f"Model {model!r} has no version with the number or hash {wanted}.")
    if len({hashes[number] for number in matches}) > 1:
        raise BatchproofError(
            f"Versions {', '.join(matches)} of {model!r} have hashes that start with {wanted}. "
            "Give more digits."
        )
    return preferred if preferred in matches else matches[-1]


def promote(
    model: Path,
    wanted: str,
    check: Callable[[Bundle], object] = Bundle.check,
    why: str | None = None,
) -> Bundle:
    """Make the version with this number or hash the one that serves, unless `check` raises."""
    if (model / MANIFEST).exists():
        raise BatchproofError(f"{model} is one version. Give its model's folder, {model.parent}.")
    if not versions(model):
        raise BatchproofError(f"There is no model at {model}: it has no versions.")
    bundle = open_version(model, wanted)
    check(bundle)
    with history_lock(model):
        history = full_history(model)
        for record in history.written:
            if record.version == bundle.version and record.hash not in (None, bundle.model_hash):
                raise BatchproofError(
                    f"{model / bundle.version} is not the model that was given that number: "
                    f"{HISTORY} has the hash {record.hash}. Restore it, or move this one to a "
                    f"folder numbered {history.last_number + 1}."
                )
        promotion = Promotion(bundle.version, bundle.model_hash, now(), account(), why)
        save_history(model, history.with_promotion(promotion))
        _mark_promoted(model, bundle.version)
    return bundle


def _mark_promoted(model: Path, promoted: str) -> None:
    passed_over = [path for path in versions(model) if path.name != promoted]
    for folder in (model, *passed_over):
        with suppress(OSError):  # A version may be another user's, which must not stop a rollback.
            (folder / PROMOTED).touch()
