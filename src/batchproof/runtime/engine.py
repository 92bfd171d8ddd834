"""A bundle on a device, checked at load to keep its promise there."""

from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np

from batchproof.bundle.folder import MODEL, Bundle
from batchproof.bundle.manifest import TABLE_KEY, Table
from batchproof.errors import BatchproofError, InputError, first_line
from batchproof.runtime.diagnosis import device_error, gist
from batchproof.runtime.placement import place
from batchproof.runtime.runners import open_runner
from batchproof.runtime.session import usable_cores
from batchproof.tensors import Tensors, changed_rows, count_rows, join, split, take


class Engine:
    """Runs any number of rows. `notes` holds whatever a user should know about how."""

    def __init__(self, bundle: Bundle, *, device: str = "auto", threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise BatchproofError(f"The number of threads is at least 1, not {threads}.")
        self.bundle = bundle
        self.run_rows = bundle.manifest.run_rows
        self._exact = bundle.manifest.arithmetic == "exact"
        bundle.check(skip=MODEL)
        model = bundle.read(MODEL)
        self._card, self.notes = place(bundle.manifest, model, device)
        self.device = "cpu" if self._card is None else f"cuda:{self._card}"
        # The thread count changes float32 sums, so only exact models may use more than one.
        self.threads = (threads or usable_cores()) if self._exact and self._card is None else 1
        try:
            self._load(model)
        except InputError as error:
            raise BatchproofError(f"{bundle.path} fails on its own probe rows. {error}") from error

    @property
    def fewest_rows(self) -> int:
        """The size below which a run is no quicker, because it would be padded."""
        return 1 if self._exact else self.run_rows

    def run(self, inputs: Tensors) -> Tensors:
        rows = count_rows(inputs)
        if rows == 0:
            return {
                s.name: np.empty((0, *s.shape), s.dtype) for s in self.bundle.manifest.graph_outputs
            }
        try:
            if rows <= self.run_rows:
                return self._runner(inputs)
            return join([self._runner(part) for part in split(inputs, self.run_rows)])
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise device_error(error) or InputError(
                f"The model fails: {first_line(error).rpartition('Status Message: ')[2]}."
            ) from error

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
        self._runner = self._open(model, [self.run_rows])
        if self._position_matters():
            self.run_rows = 1
            self._runner = self._open(model, [1])
            self.notes.append("A row's place in a run changes its bits here, so rows run singly.")
        inputs, expected = self.bundle.manifest.probe_rows()
        if changed_rows(self.run(inputs), expected).any():
            self.notes.append("This float32 model's bits differ from those recorded at its export.")

    def _open(self, model: bytes, sizes: Sequence[int]) -> Callable[[Tensors], Tensors]:
        manifest = self.bundle.manifest
        try:
            runner = open_runner(model, manifest, sizes, self._card, threads=self.threads)
            self._check_table(runner.metadata)
        except BatchproofError:
            raise
        except Exception as error:
            raise device_error(error) or BatchproofError(
                f"onnxruntime cannot load {self.bundle.path / MODEL}: {gist(error)}."
            ) from error
        self.notes += [note for note in runner.notes if note not in self.notes]
        return runner.run

    def _check_table(self, metadata: Mapping[str, str]) -> None:
        """The model's hash vouches for its columns and classes, since the graph carries them."""
        carried = metadata.get(TABLE_KEY, "null")
        if msgspec.json.decode(carried, type=Table | None) != self.bundle.manifest.table:
            raise BatchproofError(
                f"The columns or classes in the manifest of {self.bundle.path} are not those of "
                "its model. Restore the manifest, or export the model again."
            )

    def _replay_probe(self, sizes: Sequence[int]) -> None:
        inputs, expected = self.bundle.manifest.probe_rows()
        for size in sorted({*sizes, count_rows(inputs)}):
            rows = np.arange(size) % count_rows(inputs)
            if changed_rows(self.run(take(inputs, rows)), take(expected, rows)).any():
                raise BatchproofError(
                    f"{self.bundle.path} gives other bits on {self.device} than at its export, so "
                    "it is not served. Either its manifest was changed, or this runtime does not "
                    "round each operation as written."
                )

    def _position_matters(self) -> bool:
        """Try every probe row in every place of a run. A pass is evidence, not proof."""
        inputs, _ = self.bundle.manifest.probe_rows()
        count = count_rows(inputs)
        if self.run_rows == 1:
            return False
        alone = join([self.run(row) for row in split(inputs, 1)])
        rotations = ((np.arange(self.run_rows) + shift) % count for shift in range(count))
        return any(
            changed_rows(self.run(take(inputs, rows)), take(alone, rows)).any()
            for rows in rotations
        )


def padded_sizes(run_rows: int) -> list[int]:
    """The run sizes that an exact model uses on a GPU: powers of four, and the largest."""
    return [*(4**power for power in range(16) if 4**power < run_rows), run_rows]
