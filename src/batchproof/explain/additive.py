"""Exact reasons for trees and linear models, on the scale on which their terms add up."""

from functools import lru_cache

import numpy as np

from batchproof.bundle.basis import Terms
from batchproof.explain.reference import mean
from batchproof.explain.shapley import Attribution
from batchproof.explain.tree_shap import TreeSum
from batchproof.runtime.session import open_session, run_session
from batchproof.tensors import Array, Tensors, count_rows

# Following a row and a reference row through the trees takes about as long as scoring this many.
_ROWS_FOR_TREES = 32
# Each class that is explained holds a value for every node.
_SCORES_KEPT = 16


class Additive:
    def __init__(self, terms: Terms, reference: Tensors, width: int) -> None:
        self._terms = terms
        self._session = open_session(terms.graph)
        self._reference = self._features(reference)
        self._score = lru_cache(_SCORES_KEPT)(
            lambda entry: _Score(terms, entry, self._reference, width)
        )
        self.made_up_rows = _ROWS_FOR_TREES * count_rows(reference) if terms.trees else 0

    def scores(self, inputs: Tensors) -> Array:
        """[rows, entries]"""
        features = self._features(inputs)
        return np.stack([self._score(i).at(features) for i in range(len(self._terms.bias))], axis=1)

    def attribute(self, inputs: Tensors, entries: Array) -> list[Attribution]:
        features = self._features(inputs)
        found: dict[int, Attribution] = {}
        for entry in np.unique(entries).tolist():
            rows, score = np.flatnonzero(entries == entry), self._score(entry)
            contributions = score.contributions(features[rows])
            at_rows = score.at(features[rows]).tolist()
            for index, row in enumerate(rows.tolist()):
                found[row] = Attribution(contributions[index], at_rows[index], score.at_reference)
        return [found[row] for row in range(len(entries))]

    def _features(self, inputs: Tensors) -> Array:
        (features,) = run_session(self._session, inputs).values()
        return features


class _Score:
    """One entry of the model's output."""

    def __init__(self, terms: Terms, entry: int, reference: Array, width: int) -> None:
        self._bias, self._reference, self._width = terms.bias[entry], reference, width
        self._linear = [
            (feature, terms.columns[feature], weight, mean(reference[:, feature]))
            for feature, weight in enumerate(terms.linear[:, entry].tolist())
            if weight
        ]
        self._trees = None
        if terms.trees:
            self._trees = TreeSum(terms.trees, terms.from_targets[:, entry], terms.columns, width)
        self.at_reference = mean(self.at(reference))

    def at(self, features: Array) -> Array:
        total = self._trees.scores(features) if self._trees else np.zeros(len(features))
        for feature, _, weight, _ in self._linear:
            total += weight * features[:, feature]
        return np.asarray(total + self._bias)

    def contributions(self, features: Array) -> Array:
        total = np.zeros((len(features), self._width))
        if self._trees:
            total += self._trees.contributions(features, self._reference)
        for feature, column, weight, reference_mean in self._linear:
            total[:, column] += weight * (features[:, feature] - reference_mean)
        return total
