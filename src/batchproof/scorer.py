"""The steps from a row to its answer. `Model`, file scoring and the service all take them."""

from collections.abc import Sequence
from typing import Any

from batchproof.bundle.folder import TOKENIZER
from batchproof.bundle.manifest import PASSED
from batchproof.errors import InputError
from batchproof.runtime.engine import Engine
from batchproof.schema.answers import OUT_OF_RANGE, TRUNCATED, Answer, to_answers
from batchproof.schema.codec import Codec
from batchproof.schema.rules import Rules
from batchproof.schema.texts import Tokenizer, Tokens
from batchproof.tensors import Tensors, first_non_finite_row


class Scorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.bundle = engine.bundle
        self.manifest = manifest = engine.manifest
        length, tokenizer = manifest.length, None
        if manifest.tokenizer and length:
            tokenizer = Tokenizer(self.bundle.read(TOKENIZER), manifest.inputs, length.longest)
        self.codec = Codec(manifest.inputs, manifest.table, length, tokenizer)
        self.rules = Rules(self.codec, self.bundle.stats().columns if manifest.table else ())

    def encode(self, rows: Sequence[Any]) -> Tensors:
        """Checked tensors from a sequence of rows."""
        inputs = self.codec.encode_rows(rows)
        # A trained model takes whatever its cells can be read as.
        return self.check(inputs) if self.codec.imported else self.rules.without_markers(inputs)

    def check(self, inputs: Tensors) -> Tensors:
        return self.rules.check(inputs)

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
        answers = to_answers(self.manifest, outputs)
        for row, name in self.rules.unseen(inputs):
            answers[row].setdefault("unseen", []).append(name)
        for row, name in self.rules.out_of_range(inputs):
            answers[row].setdefault(OUT_OF_RANGE, []).append(name)
        for row in inputs.truncated if isinstance(inputs, Tokens) else ():
            answers[row][TRUNCATED] = True
        return answers
