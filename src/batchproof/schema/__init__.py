"""What a model's rows mean: rows to tensors, and tensors back to answers.

A model takes a table, tensors, text or images. `schema_for` chooses which, once, and everything
else asks the `Schema` that it gives.
"""

from collections.abc import Sequence

from batchproof.bundle.manifest import ImageRecipe, Length, Table, TensorSpec, Text
from batchproof.bundle.stats import ColumnStats
from batchproof.schema.base import Schema
from batchproof.schema.image_input import ImageInput
from batchproof.schema.table_input import ImportedTableInput, TableInput
from batchproof.schema.tensor_input import SequenceInput, TensorInput
from batchproof.schema.text_input import TextInput

__all__ = [
    "ImageInput", "ImportedTableInput", "Schema", "SequenceInput", "TableInput", "TensorInput",
    "TextInput", "schema_for",
]  # fmt: skip


def schema_for(
    inputs: Sequence[TensorSpec],
    table: Table | None = None,
    length: Length | None = None,
    tokenizer: bytes | None = None,
    stats: Sequence[ColumnStats] = (),
    text: Text | None = None,
    image: ImageRecipe | None = None,
) -> Schema:
    if image:
        return ImageInput(image)
    if length and tokenizer:
        return TextInput(inputs, length, tokenizer, text or Text())
    if length:
        return SequenceInput(inputs, length)
    if table:
        return (ImportedTableInput if table.imported else TableInput)(inputs, table, stats)
    return TensorInput(inputs)
