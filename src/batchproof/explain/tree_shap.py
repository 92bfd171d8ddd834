"""Exact Shapley values of a sum of trees, against reference rows.

Take one row, one reference row and one tree. Their mixtures all go the same way until a node sends
the two rows apart, and there they fork on that node's column. A leaf that lies behind `a` forks on
the row's side and `b` on the reference's is reached just when those `a` columns are the row's and
those `b` are not. So its value v is shared out as

    v (a - 1)! b! / (a + b)!  to each of the a,      -v a! (b - 1)! / (a + b)!  to each of the b.

This is interventional Tree SHAP, taken a generation of forks at a time. `np.bincount` adds in the
order that it is given, and a row's terms come in one order whatever is beside them.
"""

from math import comb

import numpy as np

from batchproof.bundle.basis import Trees
from batchproof.tensors import Array

# The most branches that are followed at a time, were every node to be reached. It sets the order
# of the sums, so changing it changes the reasons that stored models give.
MOST_BRANCHES = 2**21


class TreeSum:
    """The trees that have a part in one score."""

    def __init__(self, trees: Trees, from_targets: Array, columns: Array, width: int) -> None:
        self._trees, self._columns, self._width = trees, columns, width
        nodes = len(trees.true)
        self._values = np.bincount(trees.leaf, trees.value * from_targets[trees.target], nodes)
        # A tree's nodes lie together, from its root on.
        self._roots = trees.roots[np.logical_or.reduceat(self._values != 0, trees.roots)]
        self._room = max(1, MOST_BRANCHES // int(np.diff(trees.roots, append=nodes).max()))

    def scores(self, features: Array) -> Array:
        total, step = np.zeros(len(features)), max(1, MOST_BRANCHES // 32 // len(features))
        for start in range(0, len(self._roots), step):
            roots = self._roots[start : start + step]
            row, node = np.arange(len(features)).repeat(len(roots)), np.tile(roots, len(features))
            while (node != (below := self._below(node, features, row))).any():
                node = below
            np.add.at(total, row, self._values[node])
        return total

    def contributions(self, features: Array, reference: Array) -> Array:
        """[rows, columns]"""
        total, pairs = np.zeros((len(features), self._width)), len(reference) * len(self._roots)
        step = max(1, self._room // max(1, pairs))
        for first in range(0, len(features), step):
            rows = features[first : first + step]
            for start in range(0, pairs, self._room):
                pair = np.arange(start, min(start + self._room, pairs))
                tree, other = np.divmod(np.tile(pair, len(rows)), len(reference))
                self._share(
                    np.concatenate([rows, reference]),
                    total[first : first + step],
                    self._roots[tree],
                    np.arange(len(rows)).repeat(len(pair)),
                    len(rows) + other,
                )
        return total / len(reference)

    def _share(self, table: Array, total: Array, node: Array, row: Array, other: Array) -> None:
        """Add to `total` what `row` of `table` owes to each column, against its row `other`."""
        # For each branch, the columns that it forked on, from 1. The reference's are negative.
        path, generations = np.zeros((0, len(node)), np.int32), []
        while node.size:
            node, own, theirs = self._to_next_fork(table, node, row, other, path)
            forks = np.flatnonzero(own != theirs)
            column = self._columns[self._trees.feature[node[forks]]]
            weights = _weights(len(path))[:, (path > 0).sum(axis=0)]
            generations.append((self._values[node] * weights, forks, row[forks], column))
            node = np.concatenate([own[forks], theirs[forks]])
            both = np.tile(forks, 2)
            row, other = row[both], other[both]
            path = np.vstack([path[:, both], np.concatenate([column + 1, -1 - column])])

        behind: Array = np.zeros((2, 0))
        for shares, forks, row, column in reversed(generations):
            ours, others = np.split(behind, 2, axis=1)
            effects = np.bincount(row * self._width + column, ours[0] - others[1], total.size)
            total += effects.reshape(total.shape)
            shares[:, forks] = ours + others
            behind = shares

    def _to_next_fork(
        self, table: Array, node: Array, row: Array, other: Array, path: Array
    ) -> tuple[Array, Array, Array]:
        """Where each branch forks or ends, and where its two rows go from there."""
        stops, going = np.empty((3, len(node)), node.dtype), np.arange(len(node))
        while going.size:
            own, theirs = self._below(node, table, row), self._below(node, table, other)
            apart = np.flatnonzero(own != theirs)
            # At a column that it has forked on before, a branch keeps to its side.
            column = self._columns[self._trees.feature[node[apart]]] + 1
            earlier = path[:, going[apart]]
            kept, lost = (apart[(earlier == side).any(axis=0)] for side in (column, -column))
            theirs[kept], own[lost] = own[kept], theirs[lost]
            stopped = (own != theirs) | (self._trees.true[own] == own)
            done, on = np.flatnonzero(stopped), np.flatnonzero(~stopped)
            stops[:, going[done]] = (
                np.where(own == theirs, own, node)[done],
                own[done],
                theirs[done],
            )
            going, node, row, other = going[on], own[on], row[on], other[on]
        return stops[0], stops[1], stops[2]

    def _below(self, node: Array, table: Array, row: Array) -> Array:
        trees = self._trees
        values = table.take(row * table.shape[1] + trees.feature.take(node))
        holds = (values >= trees.low.take(node)) & (values <= trees.high.take(node))
        holds |= np.isnan(values) & trees.missing.take(node)
        return np.where(holds, trees.true.take(node), trees.false.take(node))


def _weights(forks: int) -> Array:
    """For each `a`: a leaf's share to a column of the row's, and to one of the reference's."""
    sides = [[a, forks - a] for a in range(forks + 1)]
    return np.array([[n and 1 / (n * comb(forks, n)) for n in both] for both in sides], float).T
