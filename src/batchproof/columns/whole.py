"""What a column offers that converts faster whole than cell by cell.

`ArrowCells` is the one such column. The service has no Arrow, so its code knows only this much.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, runtime_checkable

from batchproof.columns.values import Cells, Notation
from batchproof.tensors import Array

Convert = Callable[[Cells], Array]


@runtime_checkable
class WholeCells(Protocol):
    def join(self, pieces: Iterable[Cells]) -> Cells: ...

    def each_distinct(self, convert: Convert) -> Array: ...

    def numbers(
        self, convert: Convert, notation: Notation, dtype: str, markers: Sequence[float] = ()
    ) -> Array: ...
