"""Records as tensors again, with what the version that answered them gives now."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchproof.audit.record import Record, manifest_hash
from batchproof.bundle.folder import MANIFEST, Bundle, open_bundle, versions
from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError
from batchproof.explain.explainer import Explainer
from batchproof.runtime.engine import Engine
from batchproof.schema.answers import Answer
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, ragged

_BYTES_HELD = 2**21
_MODELS_HELD = 4


class Models:
    """A folder of models. What a log names is only ever looked up, never joined to a path."""

    def __init__(self, root: Path, device: str) -> None:
        if not root.is_dir():
            raise BatchproofError(f"There is no folder {root}. Give the folder of your models.")
        single = any((path / MANIFEST).exists() for path in versions(root))
        self.folders = {p.name: p for p in ([root.absolute()] if single else root.iterdir())}
        self.device = device
        self._by_hash: dict[str, list[Bundle]] = defaultdict(list)
        for path in (path for folder in self.folders.values() for path in versions(folder)):
            with suppress(BatchproofError):  # It is reported as missing if a record needs it.
                bundle = open_bundle(path)
                self._by_hash[bundle.model_hash].append(bundle)
        self._load = lru_cache(_MODELS_HELD)(self._try_to_load)

    def scorer(self, record: Record) -> Scorer:
        found = self._by_hash.get(record.hash, [])
        if not found:
            raise BatchproofError(f"No version here has the hash {record.hash}.")
        if record.manifest:
            found = [bundle for bundle in found if manifest_hash(bundle) == record.manifest]
        if not found:
            raise BatchproofError(
                f"A version here has its hash, but none has the {MANIFEST} that it was served "
                f"with, whose SHA-256 is {record.manifest}."
            )
        # In format 1, only its name and number tell a version from another of the same hash.
        best = max(found, key=lambda b: (b.name == record.model, b.version == record.version))
        if isinstance(loaded := self._load(best.path), str):
            raise BatchproofError(loaded)
        return loaded

    def _try_to_load(self, path: Path) -> Scorer | str:
        try:
            # A server may have taken images beyond the usual limit.
            return Scorer(Engine(open_bundle(path), device=self.device), most_pixels=math.inf)
        except BatchproofError as error:
            return str(error)


class Recorded:
    """Records of one kind, from one version. Those that do not fit it raise ValueError."""

    def __init__(self, records: list[Record], scorer: Scorer) -> None:
        self.records, self.scorer = records, scorer
        first, manifest = records[0], scorer.manifest
        self.sent = [record.sent_row() for record in records] if first.sent else None
        self.inputs = (
            scorer.encode(self.sent, first.prompt_name)
            if self.sent
            else scorer.schema.check(_as_tensors([r.inputs for r in records], manifest.inputs))
        )
        self.then = _as_tensors([record.outputs for record in records], manifest.outputs)
        self.now = scorer.run(self.inputs)
        self.explained: list[Answer] = []
        if first.reasons is not None:
            self.explained = Explainer(scorer).explain(self.inputs, first.explain_class)

    @cached_property
    def answers(self) -> list[Answer]:
        """Those that were given."""
        return self.scorer.answers(self.inputs, self.then)


def rerun(records: Iterable[Record], models: Models, skipped: Counter[str]) -> Iterator[Recorded]:
    """Whatever cannot be run is counted in `skipped`, and the rest goes on."""
    for batch in _batches(records):
        yield from _each_that_runs(batch, models, skipped)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    waiting: dict[object, list[Record]] = defaultdict(list)
    held = 0
    for r in records:
        kind = bool(r.sent), r.prompt_name, r.reasons is None, r.explain_class, r.check
        waiting[r.model, r.version, r.hash, r.manifest, kind].append(r)
        held += len(msgspec.json.encode(r))
        if held > _BYTES_HELD:
            yield from waiting.values()
            waiting, held = defaultdict(list), 0
    yield from waiting.values()


def _each_that_runs(
    records: list[Record], models: Models, skipped: Counter[str]
) -> Iterator[Recorded]:
    about = f"{records[0].model} version {records[0].version}"
    try:
        yield Recorded(records, models.scorer(records[0]))
    except (ValueError, RecursionError, msgspec.DecodeError):
        if half := len(records) // 2:
            yield from _each_that_runs(records[:half], models, skipped)
            yield from _each_that_runs(records[half:], models, skipped)
        else:
            skipped[f"{about}: A record holds a row that this model does not take."] += 1
    except BatchproofError as error:
        skipped[f"{about}: {error}"] += len(records)


def _as_tensors(rows: Sequence[Any], specs: Sequence[TensorSpec]) -> Tensors:
    """The reverse of `by_row`."""

    def tensor(spec: TensorSpec) -> Array:
        if spec.is_open:
            return ragged(np.array(row[spec.name], spec.dtype) for row in rows)
        values = np.array([row[spec.name] for row in rows], spec.dtype)
        return values.reshape(len(rows), *spec.shape)

    try:
        with np.errstate(over="raise"):
            return {spec.name: tensor(spec) for spec in specs}
    except (KeyError, TypeError, ArithmeticError) as error:
        raise ValueError(error) from error
