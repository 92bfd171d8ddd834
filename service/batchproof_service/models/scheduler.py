"""Which requests share the next run, when rows differ in length."""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import Length
from batchproof.runtime.padding import fixed_width
from batchproof.tensors import Array


def next_run(waiting: Sequence[Array], length: Length, most_rows: int) -> tuple[list[int], int]:
    """A new order for the queue, and how many rows to take from its front.

    `waiting` has the lengths of each request's rows. The first request is joined by those of its
    width, up to a run's places. The rest of that width go to the back, so widths take turns, and
    many long rows hold a short one up for one run only.
    """
    widths = [fixed_width(int(sizes[0]), length) for sizes in waiting]
    chosen: list[int] = []
    later: list[int] = []
    rows, places, full = 0, length.run_places, False
    for index in (index for index, width in enumerate(widths) if width == widths[0]):
        if not full:
            needed = np.cumsum(waiting[index][: most_rows - rows])
            fit = max(int(np.searchsorted(needed, places, side="right")), int(not rows))
            full = fit < len(waiting[index])
            if fit:
                chosen.append(index)
                rows, places = rows + fit, places - int(needed[fit - 1])
                continue
        later.append(index)
    others = [index for index, width in enumerate(widths) if width != widths[0]]
    return [*chosen, *others, *later], rows
