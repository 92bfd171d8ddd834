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
        largest_tree = int(np.diff(trees.roots, append=nodes).max())
        self._walks_at_once = max(1, MOST_BRANCHES // largest_tree)

    def scores(self, features: Array) -> Array:
        total = np.zeros(len(features))
        trees_at_once = max(1, MOST_BRANCHES // 32 // len(features))
        for start in range(0, len(self._roots), trees_at_once):
            roots = self._roots[start : start + trees_at_once]
            row = np.arange(len(features)).repeat(len(roots))
            node = np.tile(roots, len(features))
            child = self._child(node, features, row)
            while (child != node).any():
                node, child = child, self._child(child, features, row)
            np.add.at(total, row, self._values[node])
        return total

    def contributions(self, features: Array, reference: Array) -> Array:
        """[rows, columns]. A walk takes one row and one reference row through one tree."""
        total = np.zeros((len(features), self._width))
        walks_per_row = len(reference) * len(self._roots)
        rows_at_once = max(1, self._walks_at_once // max(1, walks_per_row))
        for first in range(0, len(features), rows_at_once):
            part = slice(first, first + rows_at_once)
            rows = features[part]
            for start in range(0, walks_per_row, self._walks_at_once):
                walks = np.arange(start, min(start + self._walks_at_once, walks_per_row))
                tree, reference_row = np.divmod(np.tile(walks, len(rows)), len(reference))
                self._add_contributions(
                    total[part],
                    table=np.concatenate([rows, reference]),
                    node=self._roots[tree],
                    row=np.arange(len(rows)).repeat(len(walks)),
                    other=len(rows) + reference_row,
                )
        return total / len(reference)

    def _add_contributions(
        self, total: Array, table: Array, node: Array, row: Array, other: Array
    ) -> None:
        """Each branch starts at a `node`, with a `row` of `table` and a reference row, `other`."""
        # [forks so far, branches]: the columns that a branch forked on, counted from 1. They are
        # negative where it took the reference's side.
        path = np.zeros((0, len(node)), np.int32)
        generations = []
        while node.size:  # Down the trees, where each fork makes two branches.
            node, own, theirs = self._to_next_fork(table, node, row, other, path)
            forks = np.flatnonzero(own != theirs)
            column = self._columns[self._trees.feature[node[forks]]]
            weights = _weights(len(path))[:, (path > 0).sum(axis=0)]
            generations.append((self._values[node] * weights, forks, row[forks], column))
            node = np.concatenate([own[forks], theirs[forks]])
            parents = np.tile(forks, 2)
            row, other = row[parents], other[parents]
            path = np.vstack([path[:, parents], np.concatenate([column + 1, -1 - column])])

        # Back up the trees, adding the shares of all the leaves below each fork.
        below: Array = np.zeros((2, 0))
        for shares, forks, row, column in reversed(generations):
            row_side, reference_side = np.split(below, 2, axis=1)
            effects = row_side[0] - reference_side[1]
            sums = np.bincount(row * self._width + column, effects, total.size)
            total += sums.reshape(total.shape)
            shares[:, forks] = row_side + reference_side
            below = shares

    def _to_next_fork(
        self, table: Array, node: Array, row: Array, other: Array, path: Array
    ) -> tuple[Array, Array, Array]:
        """Where each branch forks or ends, and where its two rows go from there."""
        stops = np.empty((3, len(node)), node.dtype)
        branches = np.arange(len(node))  # those that have not yet stopped
        while branches.size:
            own, theirs = self._child(node, table, row), self._child(node, table, other)
            apart = np.flatnonzero(own != theirs)
            # At a column that it has forked on before, a branch keeps to its side.
            column = self._columns[self._trees.feature[node[apart]]] + 1
            earlier = path[:, branches[apart]]
            follows_row = apart[(earlier == column).any(axis=0)]
            follows_reference = apart[(earlier == -column).any(axis=0)]
            theirs[follows_row] = own[follows_row]
            own[follows_reference] = theirs[follows_reference]

            forked = own != theirs
            stopped = forked | (self._trees.true[own] == own)
            done, going = np.flatnonzero(stopped), np.flatnonzero(~stopped)
            stops[:, branches[done]] = np.where(forked, node, own)[done], own[done], theirs[done]
            branches, node, row, other = branches[going], own[going], row[going], other[going]
        return stops[0], stops[1], stops[2]

    def _child(self, node: Array, table: Array, row: Array) -> Array:
        """Where each row goes from its node. A leaf is its own child."""
        trees = self._trees
        values = table.take(row * table.shape[1] + trees.feature.take(node))
        holds = (values >= trees.low.take(node)) & (values <= trees.high.take(node))
        holds |= np.isnan(values) & trees.missing.take(node)
        return np.where(holds, trees.true.take(node), trees.false.take(node))


def _weights(forks: int) -> Array:
    """[2, forks + 1]: for each `a`, a leaf's share to one of the a, and to one of the b."""
    weights = np.zeros((2, forks + 1))
    for a in range(1, forks + 1):
        weights[0, a] = 1 / (a * comb(forks, a))
    weights[1] = weights[0, ::-1]  # b = forks - a
    return weights
