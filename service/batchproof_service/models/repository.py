"""The folder of models, watched while it is served."""

import asyncio
import errno
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from batchproof.bundle.folder import (
    MANIFEST,
    PROMOTED,
    broken_promotion,
    check_needs_no_promotion,
    checked_history,
    has_hash,
    name_version,
    open_bundle,
    stated_hash,
    versions,
)
from batchproof.bundle.history import HISTORY, NO_HISTORY, History, Promotion
from batchproof.errors import BatchproofError, brief
from batchproof.memory import release_memory
from batchproof.runtime.devices import choose_card
from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.logs import log, log_failure
from batchproof_service.metrics import Metrics
from batchproof_service.models.backoff import Backoff
from batchproof_service.models.served import ServedModel

# Older versions are loaded when they are asked for, and those used last stay in memory: from two,
# so that a pair can be compared, up to four if their files together are within the size.
_FEWEST_OLDER, _MOST_OLDER = 2, 4
_OLDER_BYTES = 64 * 2**20
# A want of memory or descriptors can surface as any error, so every failed load is tried again.
_RETRY_SECONDS = 1.0, 300.0
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}

Fingerprint = frozenset[tuple[str, int, int]]


@dataclass
class Version:
    path: Path
    fingerprint: Fingerprint
    model_hash: str | None = None
    served: ServedModel | None = None
    problem: str | None = None
    checked: bool = False
    used: float = 0.0
    retry: Backoff = field(default_factory=lambda: Backoff(*_RETRY_SECONDS))
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self.fingerprint)


@dataclass(frozen=True)
class Entry:
    """A model's versions, oldest first, and the one that takes its traffic."""

    versions: dict[str, Version]
    current: ServedModel | None
    history: History = NO_HISTORY
    fault: str | None = None  # why the promotion cannot be followed

    @property
    def promoted(self) -> str | None:
        return self.history.promoted.version if self.history.promoted else None

    @property
    def waiting(self) -> list[str]:
        return [number for number in self.versions if self.history.waits(number)]

    @property
    def problems(self) -> dict[str, str]:
        problems = {number: v.problem for number, v in self.versions.items() if v.problem}
        if self.fault:
            problems[self.promoted or "promoted"] = self.fault
        return problems

    @property
    def why_unserved(self) -> str:
        problems = self.problems
        return problems.get(self.promoted or "") or list(problems.values())[-1]

    def number(self, name: str, wanted: str) -> str:
        """The version that a number or a hash names. It may be one that is only in memory."""
        preferred = self.current.version if self.current else self.promoted
        return name_version(name, wanted, self._hashes, preferred)

    @cached_property
    def _hashes(self) -> dict[str, str | None]:
        held = {self.current.version: self.current.model_hash} if self.current else {}
        return {number: version.model_hash for number, version in self.versions.items()} | held


class Repository:
    def __init__(
        self,
        root: Path,
        settings: Settings,
        metrics: Metrics,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not root.is_dir():
            raise BatchproofError(
                f"There is no folder {root}. Give the folder that holds your models."
            )
        if (root / MANIFEST).exists():
            raise BatchproofError(
                f"{root} is one version. Serve its model's folder, {root.parent}."
            )
        choose_card(settings.device)
        self._root, self._settings, self._metrics = root.absolute(), settings, metrics
        self._clock = clock
        # One at a time, since a load takes several times the model's size while it lasts.
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="older-versions")
        # Replaced whole by `refresh`, so the event loop reads it without a lock.
        self.entries: dict[str, Entry] = {}
        # Kept when a folder goes, since it may come back by a copy that brings the history last.
        self._had_promotion: set[str] = set()
        self.refresh()
        self._unserved_at_start = {
            name for name, entry in self.entries.items() if entry.current is None
        }
        if self.entries and len(self._unserved_at_start) == len(self.entries):
            raise BatchproofError(next(iter(self.entries.values())).why_unserved)
        if not self.entries:
            log("no models yet", logging.WARNING, folder=str(root))

    @property
    def ready(self) -> bool:
        """Whether every model that was there at the start is served.

        A broken model that appears later does not count, or it would stop every replica at once.
        """
        unserved = {name for name, entry in self.entries.items() if entry.current is None}
        return len(unserved) < len(self.entries) and not unserved & self._unserved_at_start

    def loaded(self) -> list[ServedModel]:
        current = [entry.current for entry in self.entries.values() if entry.current]
        older = [v.served for entry in self.entries.values() for v in entry.versions.values()]
        return current + [served for served in older if served and served not in current]

    def digest_traffic(self) -> None:
        for model in self.loaded():
            model.monitor.digest()

    def serving(self, name: str, wanted: str | None) -> ServedModel | None:
        """The version with this number or hash, if in memory. This never loads, waits or raises."""
        entry = self.entries.get(name)
        if entry is None:
            return None
        if wanted is None:
            return entry.current
        try:
            number = entry.number(name, wanted)
        except BatchproofError:
            return None
        if entry.current and number == entry.current.version:
            return entry.current
        version = entry.versions[number]
        version.used = self._clock()
        return _if_it_matches(version.served, wanted)

    async def find(self, name: str, wanted: str | None) -> ServedModel:
        """A name, number or hash from a request is only ever looked up, never joined to a path."""
        entry = self.entries.get(name)
        if served := self.serving(name, wanted):
            return served
        if entry is None:
            raise HttpError(404, f"There is no model named {brief(name)}.")
        if wanted is None:
            if entry.current:
                return entry.current
            if entry.promoted or entry.fault:
                raise HttpError(503, f"Model {name!r} is not served: {entry.why_unserved}")
            wanted = list(entry.versions)[-1]
        try:
            number = entry.number(name, wanted)
        except BatchproofError as error:
            raise HttpError(404, str(error)) from None
        if (version := entry.versions.get(number)) and version.retry.due(self._clock()):
            loaded = await asyncio.wrap_future(self._loader.submit(self._load_older, version))
            if served := _if_it_matches(loaded, wanted):
                return served
        problem = (version and version.problem) or "Its folder has just changed."
        raise HttpError(503, f"Version {number} of {name!r} is not served: {problem}")

    def refresh(self) -> None:
        """Look at the folder again. A new version takes traffic only once it has loaded."""
        before = {id(served) for served in self.loaded()}
        for name, paths in (found := self._scan()).items():
            self._refresh_model(name, paths)
        self.entries = {name: self.entries[name] for name in found}
        if before - {id(served) for served in self.loaded()}:
            release_memory()

    def _refresh_model(self, name: str, paths: list[Path]) -> None:
        old = self.entries.get(name, Entry({}, None))
        known = {path.name: self._look_at(path, old.versions.get(path.name)) for path in paths}
        entry = self._choose(paths[0].parent, known, old)
        self.entries = {**self.entries, name: entry}
        current = entry.current
        if entry.fault and entry.fault != old.fault:
            log("promotion not followed", logging.ERROR, model=name, error=entry.fault)
        if current and entry.promoted == current.version and current is not old.current:
            log("promotion followed", model=name, version=current.version, hash=current.model_hash)
        for version in known.values():
            if old.current and old.current is not current and version.served is old.current:
                version.served = None

    def _choose(self, model: Path, known: dict[str, Version], old: Entry) -> Entry:
        """While a promotion cannot be followed, traffic stays where it is, or is refused."""
        history = old.history
        try:
            copying = model.name in self._had_promotion and not (model / HISTORY).exists()
            history = checked_history(model, had_promotion=copying or bool(old.promoted))
            if history.promoted is None:
                return Entry(known, self._newest(known, old.current, history), history)
            self._had_promotion.add(model.name)
            for version in (v for number, v in known.items() if history.waits(number)):
                self._check(version)
            promoted = self._promoted(model, known, history.promoted)
            return Entry(known, promoted or old.current, history)
        except BatchproofError as error:
            return Entry(known, old.current, history, self._without_root(error))

    def _promoted(
        self, model: Path, known: dict[str, Version], promotion: Promotion
    ) -> ServedModel | None:
        if promotion.version not in known:
            raise BatchproofError(broken_promotion(model, promotion, "is missing"))
        served = self._load(known[promotion.version])
        if served and served.model_hash != promotion.hash:
            raise BatchproofError(broken_promotion(model, promotion, "holds another model"))
        return served

    def _newest(
        self, known: dict[str, Version], held: ServedModel | None, history: History
    ) -> ServedModel | None:
        for number, version in reversed(known.items()):
            if served := self._load(version):
                check_needs_no_promotion(version.path, history)
                return served
            if held and held.version == number:
                return held  # Its folder has been damaged, and what is in memory has not.
        return None

    def _scan(self) -> dict[str, list[Path]]:
        single = any((path / MANIFEST).exists() for path in versions(self._root))
        folders = [self._root] if single else sorted(self._root.iterdir())
        visible = (folder for folder in folders if single or not folder.name.startswith("."))
        return {folder.name: paths for folder in visible if (paths := _versions(folder))}

    def _look_at(self, path: Path, known: Version | None) -> Version:
        """What is known of a folder is forgotten when its files change, as during a copy."""
        try:
            files = [(file.name, file.stat()) for file in path.iterdir() if file.name != PROMOTED]
        except OSError as error:
            if known and error.errno in _SHORTAGES:
                return known
            files = []
        fingerprint = frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in files)
        version = (
            known if known and known.fingerprint == fingerprint else Version(path, fingerprint)
        )
        version.model_hash = version.model_hash or stated_hash(path)
        return version

    def _load(self, version: Version) -> ServedModel | None:
        with version.lock:
            if version.served or not version.retry.due(self._clock()):
                return version.served
            try:
                served = ServedModel(version.path, self._settings, self._metrics)
            except Exception as error:
                self._note_failure(version, error)
                return None
            version.served, version.problem = served, None
            version.retry.reset()
            log(
                "model loaded",
                model=served.name,
                version=served.version,
                hash=served.model_hash,
                arithmetic=served.manifest.arithmetic,
                device=served.device,
                notes=served.scorer.engine.notes,
            )
            return served

    def _check(self, version: Version) -> None:
        """A version that waits is not loaded, but damage to it is found before its promotion."""
        if not version.checked and version.retry.due(self._clock()):
            try:
                open_bundle(version.path).check()
                version.checked, version.problem = True, None
            except BatchproofError as error:
                self._note_failure(version, error)

    def _note_failure(self, version: Version, error: Exception) -> None:
        """A version that fails again in the same way is not logged again."""
        about: dict[str, Any] = {"model": version.path.parent.name, "version": version.path.name}
        known = version.problem
        if isinstance(error, BatchproofError):
            version.problem = self._without_root(error)
            if version.problem != known:
                log("model not loaded", logging.ERROR, **about, error=str(error))
        else:
            version.problem = "It could not be loaded. The server's log has the place."
            if version.problem != known:
                log_failure("model not loaded", error, **about)
        version.retry.failed(self._clock())

    def _without_root(self, error: BatchproofError) -> str:
        return str(error).replace(f"{self._root}/", "")

    def _load_older(self, version: Version) -> ServedModel | None:
        if served := version.served:
            return served
        if served := self._load(version):
            version.used = self._clock()
            self._unload_idle()
        release_memory()
        return served

    def _unload_idle(self) -> None:
        older = [
            version
            for entry in self.entries.values()
            for version in entry.versions.values()
            if version.served and version.served is not entry.current
        ]
        older.sort(key=lambda version: version.used)
        while len(older) > _MOST_OLDER or (
            len(older) > _FEWEST_OLDER and sum(version.size for version in older) > _OLDER_BYTES
        ):
            older.pop(0).served = None


def _if_it_matches(served: ServedModel | None, wanted: str) -> ServedModel | None:
    """A folder can change between a look at its hash and its loading."""
    named = served and (served.version == wanted or has_hash(served.model_hash, wanted))
    return served if named else None


def _versions(folder: Path) -> list[Path]:
    try:
        return versions(folder)
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise  # The model is still there, and must not be unloaded as if it had gone.
        return []  # such as a volume's lost+found
