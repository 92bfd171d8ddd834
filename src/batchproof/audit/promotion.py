"""Choosing the version that serves, and saying which requests it would refuse."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from batchproof.bundle import folder
from batchproof.bundle.decision import Decision, losses
from batchproof.bundle.folder import Bundle
from batchproof.bundle.manifest import Column, Manifest
from batchproof.errors import BatchproofError, InputError, brief
from batchproof.runtime.engine import Engine
from batchproof.schema.names import match_names
from batchproof.scorer import Scorer

_NAMES_SHOWN = 20


def promote(model: str | os.PathLike[str], version: str | int, *, why: str | None = None) -> Path:
    """Make the version with this number or hash the one that serves, and return its folder.

    It warns if that version cannot take the requests that the present one takes.
    """
    found: list[str] = []
    bundle = promote_version(Path(model), str(version), why, found.append)
    for sentence in found:
        warnings.warn(sentence, stacklevel=2)
    return bundle.path


def promote_version(
    model: Path, version: str, why: str | None, warn: Callable[[str], None]
) -> Bundle:
    def load(bundle: Bundle) -> None:
        bundle.check()
        Scorer(Engine(bundle, device="cpu"))  # A card's memory belongs to the running server.
        try:
            present = folder.open_bundle(model)
        except BatchproofError:  # Promoting is how a broken version is left.
            return
        for change in _changes(present.manifest, bundle.manifest):
            warn(f"Unlike version {present.version}, version {bundle.version} {change}.")

    # A command's argument may hold bytes that are not UTF-8.
    why = why and why.encode(errors="backslashreplace").decode()
    return folder.promote(model, version, load, why)


def _changes(old: Manifest, new: Manifest) -> Iterator[str]:
    yield from (f"lacks {lost}" for lost in losses(Decision.of(old), Decision.of(new)))
    if old.table and new.table and old.table.named and new.table.named:
        yield from _column_changes(old.table.columns, new.table.columns)
        return
    if old.table and old.table.named:
        yield f"has no column names, so it refuses {_listed([c.name for c in old.table.columns])}"
    elif old.tokenizer and not new.tokenizer:
        yield "takes no text"
    elif old.image and not new.image:
        yield "takes no images"
    elif old.inputs != new.inputs and not (old.tokenizer or old.image):
        yield f"takes {', '.join(f'{s.name!r} as {s.dtype} {list(s.shape)}' for s in new.inputs)}"
    elif old.length and new.length and not old.tokenizer:
        shortest, longest = new.length.shortest, new.length.longest
        if shortest > old.length.shortest or longest < old.length.longest:
            yield f"takes only lengths from {shortest} to {longest}"
    prompts = [set(manifest.text.prompts if manifest.text else ()) for manifest in (old, new)]
    if lost := sorted(prompts[0] - prompts[1]):
        yield f"has no prompt named {_listed(lost)}"
    if new.text and new.text.pairs is not None and new.text.pairs != (old.text and old.text.pairs):
        yield "takes only pairs of texts" if new.text.pairs else "takes no pairs of texts"


def _column_changes(old: tuple[Column, ...], new: tuple[Column, ...]) -> Iterator[str]:
    before = {column.name: column for column in old}
    pairs = [(before.get(_match(column.name, list(before))), column) for column in new]
    kept = [(a, b) for a, b in pairs if a]
    changes = {
        "needs a value for": [b for a, b in pairs if not a],
        "takes only numbers for": [
            b for a, b in kept if a.kind in ("category", "text") and b.kind in ("number", "code")
        ],
        "refuses a missing value for": [b for a, b in kept if a.missing and not b.missing],
        "refuses some categories of": [
            b for a, b in kept if b.closed and not (a.closed and {*a.categories} <= {*b.categories})
        ],
    }
    for change, columns in changes.items():
        if columns:
            yield f"{change} {_listed([column.name for column in columns])}"
    if len(kept) == len(new) and [a for a, _ in kept] != list(old):
        yield f"reads a row that is a list as {_listed([column.name for column in new])}"


def _match(name: str, names: list[str]) -> str:
    try:
        return str(match_names([name], names)[0])
    except InputError:
        return name


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(brief, names[:_NAMES_SHOWN])) + more
