"""What training prints as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from batchproof.bundle.manifest import Table
from batchproof.terminal import aligned, say
from batchproof_training.data.guesses import Reading
from batchproof_training.data.raw_column import listed
from batchproof_training.fit.loop import Epoch

_MOST_LINES = 60
_OVERRULE = "To read a column otherwise, or keep one, pass --category, --number or --ignore COLUMN."


class Progress:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose

    def show_table(
        self, table: Table, readings: list[Reading], rows: int, notices: list[str], *, guessed: bool
    ) -> None:
        if not self._verbose:
            return
        say(f"Read {rows:,} rows.", *notices)
        if table.missing is not None:
            marks = [marker for marker in table.missing if marker.strip()]
            words = f" and {listed(marks, 20)}" if marks else ""
            say(f"Only empty cells{words} are missing values, in every prediction too.")
        # In a very wide table, only what is not a plain number is worth a line.
        wide = len(readings) > _MOST_LINES
        shown = [r for r in readings if not (wide and r.column and r.column.kind == "number")]
        say(
            *aligned([(r.name, r.column.kind if r.column else "left out", r.detail) for r in shown])
        )
        if len(shown) < len(readings):
            say(f"  {len(readings) - len(shown)} columns of numbers; report.html lists them")
        say(_OVERRULE)
        if table.classes:
            task = f"classification of {listed(table.classes, 10)}"
            if guessed and isinstance(table.classes[0], int) and len(table.classes) > 2:
                task += " (or pass --task regression)"
        else:
            task = "regression (or pass --task classification)" if guessed else "regression"
        say(f"Target {table.target!r}: {task}")

    @contextmanager
    def epochs(self) -> Iterator[Callable[[Epoch], None]]:
        """A bar in a terminal, and a line for each fifth of the way elsewhere."""
        with tqdm(
            desc="Training", unit="epoch", leave=False, disable=None if self._verbose else True
        ) as bar:

            def on_epoch(epoch: Epoch) -> None:
                losses = f"loss {epoch.training_loss:.4f}, validation {epoch.validation_loss:.4f}"
                bar.total = epoch.total
                bar.set_postfix_str(losses, refresh=False)
                bar.update()
                if self._verbose and bar.disable and epoch.number % max(1, epoch.total // 5) == 0:
                    say(f"Epoch {epoch.number} of {epoch.total}: {losses}")

            yield on_epoch
