"""The steps from a row to its answer. `Model`, file scoring and the service all take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchproof.bundle.manifest import PASSED
from batchproof.columns.table_codec import TableCodec
from batchproof.columns.tensor_codec import TensorCodec, value_error
from batchproof.errors import InputError
from batchproof.runtime.engine import Engine
from batchproof.tensors import Tensors, first_non_finite_row


class Scorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.bundle = engine.bundle
        self.manifest = manifest = engine.bundle.manifest
        self.codec = (
            TableCodec(manifest.table)
            if manifest.table
            else TensorCodec(manifest.inputs, manifest.outputs)
        )

    def encode(self, rows: Sequence[Any]) -> Tensors:
        """Checked tensors from a sequence of rows."""
        inputs = self.codec.encode_rows(rows)
        return inputs if self.manifest.table else self.check(inputs)

    def check(self, inputs: Tensors) -> Tensors:
        """Refuse values that the graph has no meaning for. A trained model reads NaN as missing."""
        table = self.manifest.table
        if len(inputs) > 1 and len({len(array) for array in inputs.values()}) > 1:
            raise InputError("The inputs have different numbers of rows.")
        for spec in self.manifest.inputs:
            array = inputs[spec.name]
            bad = np.isinf(array) if table else ~np.isfinite(array)
            if np.count_nonzero(bad):
                index = int(bad.argmax())
                error = value_error(f"{array.flat[index]} is not a finite number.", index, spec)
                column = table.columns[index % spec.size].name if table else error.column
                raise InputError(error.problem, error.row, column)
        return inputs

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
