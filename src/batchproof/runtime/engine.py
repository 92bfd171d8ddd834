"""A bundle on a device, checked at load to keep its promise there."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec
import numpy as np

from batchproof.bundle.folder import MODEL, TOKENIZER, Bundle
from batchproof.bundle.manifest import CARRIED, CARRIED_FILES, Manifest
from batchproof.errors import BatchproofError, InputError, first_line
from batchproof.runtime.binding import run_shapes
from batchproof.runtime.cores import usable_cores
from batchproof.runtime.devices import cuda_words, device_error
from batchproof.runtime.integers import for_device
from batchproof.runtime.padding import (
    filled_run,
    fixed_width,
    for_a_card,
    rows_at,
    run_at,
    run_ragged,
)
from batchproof.runtime.parallel import ParallelRuns
from batchproof.runtime.placement import place
from batchproof.runtime.runners import open_runner
from batchproof.tensors import (
    Array,
    Tensors,
    changed_rows,
    count_rows,
    join,
    ragged,
    row_lengths,
    split,
    take,
)

# Up to this many columns, a chunk of a file holds several runs.
_FEW_COLUMNS = 100


class Engine:
    """Runs any number of rows, for any number of threads at once.

    `notes` holds whatever a user should know about how. `bulk` says that rows will come by the
    ten thousand.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        device: str = "auto",
        threads: int | None = None,
        bulk: bool = False,
    ) -> None:
        if threads is not None and threads < 1:
            raise BatchproofError(f"The number of threads is at least 1, not {threads}.")
        self.bundle = bundle
        self.run_rows = bundle.manifest.run_rows
        self._exact = bundle.manifest.arithmetic == "exact"
        bundle.check(skip=MODEL)
        model = bundle.read(MODEL)
        self._card, self.notes = place(bundle.manifest, model, device)
        if bundle.manifest.precision != "full":
            model = for_device(model, self._card)
        self.device = "cpu" if self._card is None else f"cuda:{self._card}"
        self.manifest = bundle.manifest if self._card is None else for_a_card(bundle.manifest)
        self.threads = (threads or usable_cores()) if self._card is None else 1
        # Threads within a run change float32 sums, so there they take whole runs instead.
        # So they do for a small table in bulk, whose nodes are too small to be worth sharing.
        if self._exact and not (bulk and has_few_columns(bundle.manifest)):
            self._threads_in_a_run, self._parallel = self.threads, ParallelRuns(1)
        else:
            self._threads_in_a_run, self._parallel = 1, ParallelRuns(self.threads)
        try:
            self._load(model)
        except InputError as error:
            raise BatchproofError(f"{bundle.path} fails on its own probe rows. {error}") from error

    @property
    def fewest_rows(self) -> int:
        """The size below which a run is no quicker, because it would be padded."""
        return 1 if self._exact else self.run_rows

    def run(self, inputs: Tensors) -> Tensors:
        """Inputs and outputs that have an open size are ragged."""
        rows, manifest = count_rows(inputs), self.manifest
        if rows == 0:
            return {
                s.name: ragged([]) if s.is_open else np.empty((0, *s.shape), s.dtype)
                for s in manifest.graph_outputs
            }
        try:
            if manifest.length:
                fixed = not self._exact or self._card is not None
                return run_ragged(
                    self._runner, manifest, inputs, self.run_rows, self._parallel, fixed=fixed
                )
            if rows <= self.run_rows:
                return self._runner(inputs)
            return join(self._parallel.map(self._runner, [*split(inputs, self.run_rows)]))
        except MemoryError as error:
            raise _failure(error) from error

    def first_failing_row(self, inputs: Tensors) -> int:
        """Bisect rows that fail together down to the first that fails."""
        low, high = 0, count_rows(inputs)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self.run(take(inputs, slice(low, middle)))
                low = middle
            except InputError:
                high = middle
        return low

    def _load(self, model: bytes) -> None:
        if self._exact:
            sizes = padded_sizes(self.run_rows)
            self._runner = self._open(model, sizes)
            self._replay_probe(sizes if self._card is not None else [1, self.run_rows])
            return
        if (length := self.manifest.length) and not length.padding:
            self.run_rows = 1  # There are too many shapes to try whether a row's place matters.
        self._runner = self._open(model, [self.run_rows])
        if self._position_matters():
            self.run_rows = 1
            self._runner = self._open(model, [1])
            self.notes.append("A row's place in a run changes its bits here, so rows run singly.")
        inputs, expected = self.manifest.probe_rows()
        if changed_rows(self.run(inputs), expected).any():
            self.notes.append("This float32 model's bits differ from those recorded at its export.")

    def _open(self, model: bytes, sizes: Sequence[int]) -> Callable[[Tensors], Tensors]:
        manifest = self.manifest
        try:
            runner = open_runner(model, manifest, sizes, self._card, threads=self._threads_in_a_run)
            self._check_carried(runner.metadata)
            self._check_files(runner.metadata)
        except BatchproofError:
            raise
        except Exception as error:
            raise device_error(error) or BatchproofError(
                f"onnxruntime cannot load {self.bundle.path / MODEL}: {cuda_words(error)}."
            ) from error
        self.notes += [note for note in runner.notes if note not in self.notes]

        def run(inputs: Tensors) -> Tensors:
            try:
                return runner.run(inputs)
            except Exception as error:  # onnxruntime's exceptions share no other base.
                raise _failure(error) from error

        return run

    def _check_carried(self, metadata: Mapping[str, str]) -> None:
        """The model's hash vouches for its columns, classes and prompts: the graph has them."""
        for name, key in CARRIED.items():
            stated = getattr(self.manifest, name)
            kind = Manifest.__annotations__[name]
            if msgspec.json.decode(metadata.get(key, "null"), type=kind) != stated:
                raise BatchproofError(
                    f"The columns, classes or prompts in the manifest of {self.bundle.path} are "
                    "not those of its model. Restore the manifest, or export the model again."
                )

    def _check_files(self, metadata: Mapping[str, str]) -> None:
        files = self.manifest.files
        for name, key in CARRIED_FILES.items():
            contradicts_flag = name == TOKENIZER and self.manifest.tokenizer != (name in files)
            if metadata.get(key) != files.get(name) or contradicts_flag:
                raise BatchproofError(
                    f"The {name} of {self.bundle.path} is not the one that its model was exported "
                    "with. Restore the bundle, or export the model again."
                )

    def _replay_probe(self, sizes: Sequence[int]) -> None:
        inputs, expected = self.manifest.probe_rows()
        for rows, outputs in self._replays(inputs, sizes):
            if changed_rows(outputs, take(expected, rows)).any():
                raise BatchproofError(
                    f"{self.bundle.path} gives other bits on {self.device} than at its export, so "
                    "it is not served. Either its manifest was changed, or this runtime does not "
                    "round each operation as written."
                )

    def _replays(self, inputs: Tensors, sizes: Sequence[int]) -> Iterator[tuple[Array, Tensors]]:
        """Some of the probe's rows and their outputs: in runs of each size, and then padded."""
        manifest, length, count = self.manifest, self.manifest.length, count_rows(inputs)
        run_sizes = set(sizes)
        if length:
            probe_length = int(row_lengths(inputs, manifest.open_inputs)[0])
            run_sizes = {rows_at(probe_length, length, size) for size in sizes}
        for size in sorted({count, *run_sizes}):
            rows = np.arange(size) % count
            yield rows, self.run(take(inputs, rows))
        if not (length and length.padding):
            return
        # A GPU captures each shape apart. On the CPU, one wider run stands for them all.
        wider = fixed_width(probe_length + 1, length)
        for width, size in run_shapes(manifest, sizes):
            if width == wider or (self._card is not None and width >= probe_length):
                rows = np.arange(size) % count
                yield rows, run_at(self._runner, manifest, take(inputs, rows), width)

    def _position_matters(self) -> bool:
        """Try every probe row in every place of a run. A pass is evidence, not proof."""
        if self.run_rows == 1:
            return False
        inputs, _ = self.manifest.probe_rows()
        count = count_rows(inputs)
        alone = join([self.run(row) for row in split(inputs, 1)])
        for shift in range(count):
            rows = (np.arange(self.run_rows) + shift) % count
            if changed_rows(self.run(take(inputs, rows)), take(alone, rows)).any():
                return True
        # The probe has one length, and each width may take other kernels.
        for width, size in run_shapes(self.manifest, [self.run_rows]):
            if width and size > 1:
                run = filled_run(self.manifest, width, size)
                moved = np.roll(np.arange(size), 1)
                expected = take(self._runner(run), moved)
                if changed_rows(self._runner(take(run, moved)), expected).any():
                    return True
        return False


def has_few_columns(manifest: Manifest) -> bool:
    return manifest.table is not None and len(manifest.table.columns) <= _FEW_COLUMNS


def _failure(error: Exception) -> BatchproofError:
    _, _, message = first_line(error).rpartition("Status Message: ")
    return device_error(error) or InputError(f"The model fails: {message}.")


def padded_sizes(run_rows: int) -> list[int]:
    """The run sizes that an exact model uses on a GPU: powers of four, and the largest."""
    return [*(4**power for power in range(16) if 4**power < run_rows), run_rows]
