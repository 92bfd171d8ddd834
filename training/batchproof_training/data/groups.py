"""Rows that must stay on one side of a split, or a model would be judged on what it has seen."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.errors import BatchproofError
from batchproof.tensors import Array
from batchproof_training.data.dataset import Dataset

FEWEST_GROUPS = 5
_FEW_COMBINATIONS = 100
# A row is very common if its copies are more than both of these.
_COMMON_SHARE = 0.1
_COMMON_ROWS = 20


@dataclass(frozen=True)
class Groups:
    """A number for each row. Rows that belong together have the same one."""

    data: Array
    test: Array  # A number below len(data) is that of a group that training has too.
    notices: list[str]

    @property
    def unseen(self) -> Array:
        """Which test rows are of no group of the training table."""
        return self.test >= len(self.data)


def find_groups(table: Table, data: Dataset, test: Dataset | None, column: str | None) -> Groups:
    """By the name in `column`. A row with no such name goes with the rows that equal it."""
    parts, rows = [data, test] if test else [data], len(data.target)
    features = np.concatenate([part.features for part in parts])
    # Every NaN gets the same bits, and adding 0 turns -0 into 0.
    features = np.where(np.isnan(features), np.nan, features + 0)
    first_equal = _first_places(row.tobytes() for row in features)
    is_repeat = first_equal[:rows] != np.arange(rows)
    natural = _repeat_by_nature(table, data.features[~is_repeat], first_equal, rows)
    copy_of = np.where(natural, np.arange(len(first_equal)), first_equal).tolist()
    names = [name for part in parts for name in part.groups]
    groups = _first_places(name or row for name, row in zip(names, copy_of, strict=True))

    notices, count = [], len(np.unique(groups[:rows]))
    if column is not None:
        if count < FEWEST_GROUPS:
            raise BatchproofError(
                f"Validation needs at least {FEWEST_GROUPS} groups, and {column!r} has {count}."
            )
        notices.append(f"Each of the {count:,} groups of {column!r} stays on one side of a split.")
        if lacking := names[:rows].count(None):
            notices.append(f"Rows with no {column!r}, each taken for a group: {lacking:,}.")
    distinct_in_group = set(zip(first_equal[:rows].tolist(), groups[:rows].tolist(), strict=True))
    if copies := rows - len(distinct_in_group):
        notices.append(
            f"Rows that repeat an earlier row's inputs: {copies:,}. Equal rows stay on one side "
            "of a split."
        )
    if apart := int(is_repeat.sum()) - copies:
        why = "they are of other groups" if column else "such rows recur by nature in this table"
        notices.append(
            f"Rows that repeat an earlier row's inputs, and count as new because {why}: "
            f"{apart:,}. If they are copies, the scores are too good."
        )
    if shared := int(np.sum(groups[rows:] < rows)):
        how = f"share their {column!r} with" if column and test and any(test.groups) else "equal"
        notices.append(
            f"Warning: {shared:,} of the {len(groups) - rows:,} test rows {how} a training row, "
            "so the test score may be too good."
        )
    return Groups(groups[:rows], groups[rows:], notices)


def _first_places(keys: Iterable[Hashable]) -> Array:
    """For each key, the position at which it first occurs."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, place) for place, key in enumerate(keys)])


def _repeat_by_nature(table: Table, distinct: Array, first_equal: Array, rows: int) -> Array:
    """Which rows are not copies, however many equal them: new data will have them too.

    That holds for all rows if the columns allow few combinations, or if one column of categories
    nearly settles the rest. To hold such rows out together would hide whole categories from
    training. It also holds for a very common row, such as one of zeros.
    """
    value_counts = [len(np.unique(column)) for column in distinct.T]
    widest = int(np.argmax(value_counts))
    few_combinations = math.prod(value_counts) <= _FEW_COMBINATIONS
    one_column_settles = (
        table.columns[widest].kind == "category"
        and len(distinct) < FEWEST_GROUPS * value_counts[widest]
    )
    if len(distinct) < FEWEST_GROUPS or few_combinations or one_column_settles:
        return np.ones(len(first_equal), bool)
    sizes = np.bincount(first_equal[:rows], minlength=len(first_equal))
    return sizes[first_equal] > max(_COMMON_SHARE * rows, _COMMON_ROWS)
