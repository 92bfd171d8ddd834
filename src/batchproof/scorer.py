"""The steps from a row to its answer. `Model`, file scoring and the service all take them."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from batchproof.bundle.folder import TOKENIZER
from batchproof.bundle.manifest import PASSED, Text
from batchproof.errors import InputError
from batchproof.runtime.engine import Engine
from batchproof.schema import schema_for
from batchproof.schema.answers import Answer, output_for
from batchproof.tensors import Tensors, first_non_finite_row


class Scorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.bundle = bundle = engine.bundle
        self.manifest = manifest = engine.manifest
        tokenizer = bundle.read(TOKENIZER) if manifest.tokenizer else None
        stats = bundle.stats().columns
        text = manifest.text or Text()
        if text.pairs is None and [spec.shape for spec in manifest.outputs] not in ([()], [(1,)]):
            text = replace(text, pairs=False)  # A reranker gives one score.
        self.schema = schema_for(
            manifest.inputs, manifest.table, manifest.length, tokenizer, stats, text
        )
        self.output = output_for(manifest)

    def encode(self, rows: Sequence[Any], prompt_name: str | None = None) -> Tensors:
        """Checked tensors from a sequence of rows."""
        return self.schema.check(self.schema.prompted(prompt_name).encode_rows(rows))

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

    def answers(self, inputs: Tensors, outputs: Tensors) -> list[Answer]:
        answers = self.output.answers(outputs)
        self.schema.mark_doubts(inputs, answers)
        return answers
