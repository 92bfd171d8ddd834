"""A loaded model: rows in, answers out."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from batchproof.bundle.folder import Bundle, open_bundle
from batchproof.bundle.manifest import Arithmetic
from batchproof.errors import InputError
from batchproof.explain.explainer import Explainer
from batchproof.runtime.engine import Engine
from batchproof.schema.tensor_input import as_numpy
from batchproof.schema.top_k import TopK
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, is_ragged


class Model:
    """One version of a model, ready to score rows. Get one from `batchproof.load`."""

    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None:
        self._options = device, threads
        self._scorer = Scorer(Engine(bundle, device=device, threads=threads))

    @property
    def version(self) -> str:
        return self._scorer.bundle.version

    @property
    def model_hash(self) -> str:
        """The SHA-256 of `model.onnx`. Store it with a score to reproduce that score later."""
        return self._scorer.bundle.model_hash

    @property
    def arithmetic(self) -> Arithmetic:
        return self._scorer.manifest.arithmetic

    @property
    def device(self) -> str:
        return self._scorer.engine.device

    def predict(
        self, rows: Any, top_k: int | None = None, *, prompt_name: str | None = None
    ) -> list[dict[str, Any]]:
        """One answer for each row, as the `:predict` route gives them.

        `rows` is a DataFrame, a list of dicts, a dict of columns, or an array or `torch.Tensor`
        whose columns are in the model's order. A model with a tokenizer also takes a list of texts,
        or of pairs, and puts the prompt named `prompt_name` before each.
        A model of images takes paths, files' bytes or Pillow images.
        `top_k` keeps a classifier's best few classes, best first.
        """
        best = None if top_k is None else TopK(self._scorer.output, top_k)
        inputs = self._scorer.schema.prompted(prompt_name).encode(as_numpy(rows))
        answers = self._scorer.answers(inputs, self._scorer.run(inputs))
        return best.answers(answers) if best else answers

    def explain(self, rows: Any, *, explain_class: str | int | None = None) -> list[dict[str, Any]]:
        """The answers of `predict` with their `reasons`, as the `:explain` route gives them.

        Each column's contribution is its Shapley value against the model's reference. Together they
        make up the difference in the score that `explained` names: that of `explain_class`, or else
        of the predicted class.
        """
        return self._explainer.explain(self._scorer.schema.encode(as_numpy(rows)), explain_class)

    def run(self, inputs: Mapping[str, Any]) -> Tensors:
        """The graph's output tensors for its input tensors, both by name.

        An output whose rows differ in length is an array of objects, each a row's own array.
        """
        schema = self._scorer.schema
        names, inputs = [spec.name for spec in schema.inputs], as_numpy(inputs)
        if not _has_inputs(inputs, names):
            raise InputError(f"Expected a dict with the inputs {names}.")
        tensors = {
            spec.name: schema.encode_tensor(inputs[spec.name], spec) for spec in schema.inputs
        }
        outputs = self._scorer.run(schema.check(tensors))
        return {name: _stacked(array) for name, array in outputs.items()}

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._scorer)

    def __reduce__(self) -> tuple[Any, ...]:
        # The files travel in the pickle, so a worker needs no access to the model's folder.
        return Model, (self._scorer.bundle.in_memory(), *self._options)

    def __repr__(self) -> str:
        name = self._scorer.bundle.name
        return f"<Model {name} version {self.version}, {self.arithmetic}, on {self.device}>"


def _has_inputs(given: Any, names: list[str]) -> bool:
    if not isinstance(given, Mapping) or any(name not in given for name in names):
        return False
    # Export drops an input that has no values, and a caller may send it as the source took it.
    return all(name in names or not np.asarray(given[name], object).size for name in given)


def _stacked(array: Array) -> Array:
    """Ragged rows as a plain array, if they all have one shape."""
    if is_ragged(array) and len({row.shape for row in array}) == 1:
        return np.stack(list(array))
    return array


def load(
    path: str | os.PathLike[str], *, device: str = "auto", threads: int | None = None
) -> Model:
    """Load `models/NAME/VERSION`, `models/NAME/HASH`, or the version that `models/NAME` serves.

    `device` is "auto", "cpu", "cuda" or "cuda:N". `threads` never changes an answer.
    """
    return Model(open_bundle(Path(path)), device, threads)
