"""The steps from a row to its answer. `Model`, file scoring and the service all take them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby
from operator import iadd
from typing import Any

import numpy as np
from msgspec.structs import replace

from batchproof.bundle.folder import TOKENIZER
from batchproof.bundle.manifest import PASSED, TensorSpec, Text
from batchproof.errors import BatchproofError, InputError
from batchproof.runtime.engine import Engine
from batchproof.schema import ImageInput, schema_for
from batchproof.schema.answers import Answer, output_for
from batchproof.serving import MOST_PIXELS
from batchproof.tensors import Array, Tensors, first_non_finite_row

# An input's rows: their values in one list, their little-endian bytes, or the tensor itself.
Flat = list[Any] | memoryview | Array


class Scorer:
    def __init__(self, engine: Engine, *, most_pixels: float = MOST_PIXELS) -> None:
        """`most_pixels` is the limit for an image file."""
        self.engine = engine
        self.bundle = bundle = engine.bundle
        self.manifest = manifest = engine.manifest
        tokenizer = bundle.read(TOKENIZER) if manifest.tokenizer else None
        stats = bundle.stats().columns
        text = manifest.text or Text()
        if text.pairs is None and [spec.shape for spec in manifest.outputs] not in ([()], [(1,)]):
            text = replace(text, pairs=False)  # A reranker gives one score.
        self.schema = schema_for(
            manifest.inputs, manifest.table, manifest.length, tokenizer, stats, text, manifest.image
        )
        if isinstance(self.schema, ImageInput):
            if not self.schema.passes(manifest.probe):
                raise BatchproofError(
                    f"The images in the probe of {bundle.path} decode to other pixels than at its "
                    "export, so it is not served. Install the version of Pillow that `batchproof "
                    "inspect` names."
                )
            self.schema.most_pixels = most_pixels
        self.output = output_for(manifest)

    def encode(self, rows: Sequence[Any], prompt_name: str | None = None) -> Tensors:
        """Checked tensors from a sequence of rows."""
        return self.schema.check(self.schema.prompted(prompt_name).encode_rows(rows))

    def encode_flat(self, requests: Sequence[Mapping[str, Flat]]) -> Tensors:
        """Checked tensors from several requests, each with whole rows for every input."""
        specs = self.manifest.inputs
        return self.schema.check(
            {s.name: self.tensor([r[s.name] for r in requests], s) for s in specs}
        )

    def tensor(self, parts: Sequence[Any], spec: TensorSpec) -> Array:
        """One input, unchecked, from `Flat` parts. Neighbours of one type are converted at once."""
        arrays: list[Array] = []
        for kind, alike in groupby(parts, type):
            if kind is list:
                arrays.append(self.schema.encode_flat(reduce(iadd, alike, []), spec))
            elif kind is memoryview:
                array = spec.rows_from(b"".join(alike))  # a copy, and so aligned
                arrays.append(array.view(np.uint8) != 0 if spec.dtype == "bool" else array)
            else:
                arrays += alike
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def run(self, inputs: Tensors) -> Tensors:
        """Run checked rows. If the model fails on one, or turns one down, the error names it."""
        try:
            outputs = self.engine.run(inputs)
        except InputError as error:
            raise InputError(error.problem, self.engine.first_failing_row(inputs)) from None
        if checks := self.manifest.checks:
            passed = outputs.pop(PASSED)
            if (failing := (passed < len(checks)).nonzero()[0]).size:
                raise InputError(checks[passed[failing[0]]], int(failing[0]))
        if (row := first_non_finite_row(outputs)) is not None:
            raise InputError("The model's output overflows or is not a number.", row)
        return outputs

    def answers(
        self, inputs: Tensors, outputs: Tensors, doubts: Mapping[int, Answer] | None = None
    ) -> list[Answer]:
        """Give the schema's `doubts` about the inputs if they have been found already."""
        answers = self.output.answers(outputs)
        for row, keys in (self.schema.doubts(inputs) if doubts is None else doubts).items():
            answers[row] |= keys
        return answers
