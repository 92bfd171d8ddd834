"""Models that take texts, pairs of texts, or lists of token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tokenizers

from batchproof.bundle.manifest import Length, TensorSpec
from batchproof.errors import BatchproofError, InputError, brief, first_line
from batchproof.schema.answers import TRUNCATED, Answer
from batchproof.schema.base import check_column_lengths
from batchproof.schema.nested import LISTS, to_tensor
from batchproof.schema.tensor_input import SequenceInput
from batchproof.schema.values import PLAIN, Cells, Notation
from batchproof.tensors import Array, Tensors, ragged

# In characters. A text is tokenised whole before it is cut, so this bounds the work for one.
LONGEST_TEXT = 100_000

Role = Literal["ids", "mask", "types"]


class Tokens(dict[str, Array]):
    """Inputs that were made from texts. `truncated` has the rows whose text was cut."""

    def __init__(self, inputs: Mapping[str, Array], truncated: Sequence[int]) -> None:
        super().__init__(inputs)
        self.truncated = truncated


class TextInput(SequenceInput):
    """It uses a `tokenizer.json`, less that file's own padding and truncation."""

    forms = "a list of texts"

    def __init__(self, inputs: Sequence[TensorSpec], length: Length, content: bytes) -> None:
        super().__init__(inputs, length)
        self.roles, self._longest = _by_role(inputs), length.longest
        try:
            self._compiled = tokenizers.Tokenizer.from_str(content.decode()).compile()
        except ValueError as error:
            raise BatchproofError(
                f"The tokenizer is not a tokenizer.json that can be read: {first_line(error)}."
            ) from None
        self._ones = np.ones(length.longest, self.roles.get("mask", inputs[0]).dtype)

    @property
    def largest_id(self) -> int:
        return max(self._compiled.get_vocab().values(), default=0)

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        """Each row is a text, a pair of texts, token ids, or the model's own inputs by name."""
        if rows and isinstance(rows[0], Mapping) and self.has_every_input(rows[0]):
            return super().encode_rows(rows)
        texts = [_texts_in(row, index) for index, row in enumerate(rows)]
        ids, types, truncated = [], [], []
        for index, (row, text) in enumerate(zip(rows, texts, strict=True)):
            try:
                if text is None:
                    ids.append(to_tensor([row], self.roles["ids"])[0])
                    types.append(np.zeros(len(row), np.int8))
                    continue
                # One token more than fits shows whether any had to go.
                encoding = self._encode(text, self._longest + 1)
                if len(encoding) > self._longest:
                    encoding = self._encode(text, self._longest)
                    truncated.append(index)
            except InputError as error:
                raise InputError(error.problem, index, error.column) from None
            ids.append(np.array(encoding.ids, self.roles["ids"].dtype))
            types.append(np.array(encoding.type_ids, np.int8))
        rows_of = {"ids": ids, "types": types, "mask": [self._ones[: len(row)] for row in ids]}
        inputs = {
            spec.name: ragged(row.astype(spec.dtype, copy=False) for row in rows_of[role])
            for role, spec in self.roles.items()
        }
        return Tokens(inputs, truncated)

    def encode_columns(
        self, columns: Mapping[Any, Cells], notation: Notation = PLAIN, *, trimmed: bool = False
    ) -> Tensors:
        """One column holds rows. Two hold the first and second text of each pair."""
        if self.has_every_input(columns):
            return super().encode_columns(columns)
        check_column_lengths(list(columns.values()))
        if len(columns) == 1:
            return self.encode_rows(list(*columns.values()))
        if len(columns) != 2:
            raise InputError(
                f"The model takes one column of texts, or two for pairs, and there are "
                f"{len(columns)}: {brief(list(columns), 100)}. In a file, set the others aside "
                "with --keep COLUMN, or with --ignore COLUMN at export."
            )
        for name, cells in columns.items():
            for index, cell in enumerate(cells):
                if not isinstance(cell, str):
                    raise InputError(f"{brief(cell)} is not a text.", index, str(name))
        return self.encode_rows(list(zip(*columns.values(), strict=True)))

    def mark_doubts(self, inputs: Tensors, answers: list[Answer]) -> None:
        for row in inputs.truncated if isinstance(inputs, Tokens) else ():
            answers[row][TRUNCATED] = True

    def _encode(self, text: str | list[str], most: int) -> tokenizers.Encoding:
        cut = tokenizers.Truncation(max_length=most)
        try:
            return self._compiled.encode(text, padding=None, truncation=cut)
        except ValueError as error:
            raise InputError(f"The tokenizer failed on this text: {first_line(error)}.") from None


def _texts_in(row: Any, index: int) -> str | list[str] | None:
    """A row's text or pair, checked, or None if it is a list of token ids."""
    if isinstance(row, Mapping) and len(row) == 1:
        (row,) = row.values()
    if isinstance(row, str):
        return _checked(row, index)
    if isinstance(row, LISTS) and getattr(row, "ndim", 1) == 1:
        if not any(isinstance(part, str) for part in row[:2]):
            return None
        if len(row) <= 2 and all(isinstance(part, str) for part in row):
            texts = [_checked(part, index) for part in row]
            return texts if len(texts) == 2 else texts[0]
    raise InputError(
        f"Expected a text, a list of two texts or a list of token ids, not {brief(row)}.", index
    )


def _checked(text: str, index: int) -> str:
    if len(text) > LONGEST_TEXT:
        raise InputError(
            f"The text has {len(text):,} characters, over the limit of {LONGEST_TEXT:,}. "
            "Split it, or send its beginning.",
            index,
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode: character {error.start} is a lone surrogate.", index
        ) from None
    return str(text)


def _by_role(inputs: Sequence[TensorSpec]) -> dict[Role, TensorSpec]:
    """What each input takes, by the names that Hugging Face and Keras give them."""
    found: dict[Role, TensorSpec] = {}
    for spec in inputs:
        role = _role(spec.name.lower()) if len(inputs) > 1 else "ids"
        whole = role == "mask" or spec.dtype in ("int32", "int64", "uint32", "uint64")
        if role is None or role in found or not whole or len(spec.shape) != 1:
            raise BatchproofError(
                f"A tokenizer cannot fill the input {spec.name!r}. It gives a whole number for "
                "each token, to inputs named like input_ids, attention_mask and token_type_ids."
            )
        if spec.shape != (-1,):
            raise BatchproofError(
                f"The input {spec.name!r} has a fixed length of {spec.shape[0]}, and texts need an "
                "open one. Write the ONNX file with a dynamic token axis, and give no --shape."
            )
        found[role] = spec
    if "ids" not in found:
        raise BatchproofError("The model has no input for token ids, such as input_ids.")
    return found


def _role(name: str) -> Role | None:
    if "mask" in name:
        return "mask"
    if "type" in name or "segment" in name:
        return "types"
    return "ids" if ("ids" in name or "token" in name) and "position" not in name else None
