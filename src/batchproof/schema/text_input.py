"""Models that take texts, pairs of texts, or lists of token ids."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Literal

import numpy as np
import tokenizers

from batchproof.bundle.manifest import Length, TensorSpec, Text
from batchproof.errors import BatchproofError, InputError, brief, first_line
from batchproof.schema.answers import TRUNCATED, UNPAIRED, Answer
from batchproof.schema.base import check_column_lengths
from batchproof.schema.nested import LISTS, to_tensor
from batchproof.schema.tensor_input import SequenceInput
from batchproof.schema.values import PLAIN, Cells, Notation
from batchproof.tensors import Array, Tensors, ragged

# In characters. A text is tokenised whole before it is cut, so this bounds the work for one.
LONGEST_TEXT = 100_000

Role = Literal["ids", "mask", "types"]


class Tokens(dict[str, Array]):
    """Inputs that were made from texts, with the rows that were cut and those that were no pair."""

    def __init__(
        self, inputs: Mapping[str, Array], truncated: Sequence[int], unpaired: Sequence[int] = ()
    ) -> None:
        super().__init__(inputs)
        self.truncated, self.unpaired = truncated, unpaired


class TextInput(SequenceInput):
    """It uses a `tokenizer.json`, less that file's own padding and truncation."""

    forms = "a list of texts"

    def __init__(
        self, inputs: Sequence[TensorSpec], length: Length, content: bytes, text: Text
    ) -> None:
        super().__init__(inputs, length)
        self.roles, self.text = _by_role(inputs), text
        self.token_inputs.add(self.roles["ids"].name)
        self._prompt = text.prompts.get(text.default_prompt or "", "")
        try:
            self._encode, self._vocabulary = _open_tokenizer(content.decode(), length.longest)
        except Exception as error:  # Older versions of the library raise the bare class.
            raise BatchproofError(
                f"The tokenizer is not a tokenizer.json that can be read: {first_line(error)}."
            ) from None
        self._ones = np.ones(length.longest, self.roles.get("mask", inputs[0]).dtype)

    @cached_property
    def largest_id(self) -> int:
        return max(self._vocabulary().values(), default=0)

    @cached_property
    def special_ids(self) -> tuple[list[int], list[int]]:
        """The ids that every text's encoding starts with, and those that it ends with."""
        bare, word = (list(self._encode(text)[0].ids) for text in ("", "a"))
        start = next(
            (i for i, (a, b) in enumerate(zip(bare, word, strict=False)) if a != b), len(bare)
        )
        return bare[:start], bare[start:]

    def prompted(self, name: str | None) -> "TextInput":
        if name is None:
            return self
        if name not in self.text.prompts:
            known = ", ".join(map(repr, self.text.prompts))
            raise InputError(
                f"The model has no prompt named {brief(name)}. "
                + (f"It has {known}." if known else "Export it with --prompt NAME=TEXT.")
            )
        _ = self.largest_id, self.special_ids  # so that each copy need not work them out
        other = copy(self)
        other._prompt = self.text.prompts[name]
        return other

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        """Each row is a text, a pair of texts, token ids, or the model's own inputs by name."""
        whole = bool(rows) and isinstance(rows[0], Mapping) and self.has_every_input(rows[0])
        texts = [None if whole else _texts_in(row, index) for index, row in enumerate(rows)]
        if (
            self._prompt != self.text.prompts.get(self.text.default_prompt or "", "")
            and None in texts
        ):
            raise InputError("A prompt goes before a text, not before ids.", texts.index(None))
        if whole:
            return super().encode_rows(rows)
        lone = [index for index, text in enumerate(texts) if text and len(text) == 1]
        if lone and self.text.pairs:
            raise InputError(
                'The model is a reranker, so each row is a pair: [["query", "document"]].', lone[0]
            )
        ids, types, truncated = [], [], []
        for index, (row, text) in enumerate(zip(rows, texts, strict=True)):
            try:
                if text is None:
                    ids.append(to_tensor([row], self.roles["ids"])[0])
                    types.append(np.zeros(len(row), np.int8))
                    continue
                encoding, cut = self._encode(self._prompt + text[0], *text[1:])
            except InputError as error:
                raise InputError(error.problem, index, error.column) from None
            except Exception as error:
                problem = f"The tokenizer failed on this text: {first_line(error)}."
                raise InputError(problem, index) from None
            truncated += [index] * cut
            ids.append(np.array(encoding.ids, self.roles["ids"].dtype))
            types.append(np.array(encoding.type_ids, np.int8))
        rows_of = {"ids": ids, "types": types, "mask": [self._ones[: len(row)] for row in ids]}
        inputs = {
            spec.name: ragged(row.astype(spec.dtype, copy=False) for row in rows_of[role])
            for role, spec in self.roles.items()
        }
        return Tokens(inputs, truncated, lone if self.text.pairs is None else ())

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

    def doubts(self, inputs: Tensors) -> dict[int, Answer]:
        found: dict[int, Answer] = {}
        if isinstance(inputs, Tokens):
            for key, rows in ((TRUNCATED, inputs.truncated), (UNPAIRED, inputs.unpaired)):
                for row in rows:
                    found.setdefault(row, {})[key] = True
        return found


def _open_tokenizer(
    content: str, longest: int
) -> tuple[Callable[..., tuple[Any, bool]], Callable[[], dict[str, int]]]:
    """A function from a text or two to their encoding and whether it was cut; and the vocabulary.

    transformers and Cohere's client keep the library below version 1, which has another interface.
    """
    tokenizer: Any = tokenizers.Tokenizer.from_str(content)
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_padding()
        tokenizer.enable_truncation(longest)
        return lambda *x: (
            found := tokenizer.encode(*x),
            bool(found.overflowing),
        ), tokenizer.get_vocab
    compiled = tokenizer.compile()

    def encode(*texts: str) -> tuple[Any, bool]:
        given = list(texts) if len(texts) > 1 else texts[0]
        for most in (longest + 1, longest):  # One token more than fits shows whether any must go.
            cut = tokenizers.Truncation(max_length=most)
            if len(encoding := compiled.encode(given, padding=None, truncation=cut)) <= longest:
                break
        return encoding, most == longest

    return encode, compiled.get_vocab


def _texts_in(row: Any, index: int) -> list[str] | None:
    """A row's text or pair, checked, or None if it is a list of token ids."""
    if isinstance(row, Mapping) and len(row) == 1:
        (row,) = row.values()
    if isinstance(row, str):
        return [_checked(row, index)]
    if isinstance(row, LISTS) and getattr(row, "ndim", 1) == 1:
        if not any(isinstance(part, str) for part in row[:2]):
            return None
        if len(row) <= 2 and all(isinstance(part, str) for part in row):
            return [_checked(part, index) for part in row]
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
