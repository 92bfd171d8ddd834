"""Fitted scikit-learn pipelines as graphs, with one small rule for each kind of step.

`read.py` has the whole way, `rules.py` finds and applies a step's rule, and `features.py` has what
a rule takes and gives. Importing the modules below registers their rules.
"""

from batchproof.compiler.frontend.estimators import (
    categories,
    composite,
    converted,
    functions,
    kernels,
    linear,
    transformers,
    trees,
)

__all__ = [
    "categories",
    "composite",
    "converted",
    "functions",
    "kernels",
    "linear",
    "transformers",
    "trees",
]
