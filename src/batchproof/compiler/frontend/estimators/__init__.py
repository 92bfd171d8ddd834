"""Fitted scikit-learn pipelines as graphs, with one small rule for each kind of step.

`read.py` has the whole way, `rules.py` finds and applies a step's rule, and `symbolic.py` has what
a rule takes and gives. Importing the modules below registers their rules.
"""

from batchproof.compiler.frontend.estimators import (
    categorical,
    composite,
    converted,
    function_transformer,
    kernels,
    linear,
    transformers,
    trees,
)

__all__ = [
    "categorical",
    "composite",
    "converted",
    "function_transformer",
    "kernels",
    "linear",
    "transformers",
    "trees",
]
