"""Which keys of a row the decision log keeps: those that the model read, and any asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from batchproof.schema import TableInput
from batchproof.schema.base import Schema
from batchproof.schema.names import match_names
from batchproof.schema.values import name_key

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class ColumnFilter:
    """For rows that the model has taken. Use it from one thread at a time."""

    def __init__(self, schema: Schema, log_columns: Sequence[str]) -> None:
        self._schema = schema
        self._asked_for = {name_key(name) for name in log_columns}
        # Row after row has the same keys, so the last row's are remembered.
        self._keys: list[str] = []
        self._kept: list[str] = []

    def apply(self, row: Any) -> Any:
        """A row is a Python value or, if its request was large, still JSON."""
        if type(row) is dict:
            members = row
        elif type(row) is msgspec.Raw and memoryview(row)[0] == ord("{"):
            members = _MEMBERS.decode(row)
        else:
            return row
        keys = list(members)
        if keys != self._keys:
            read = set(keys_read(self._schema, members))
            self._kept = [key for key in keys if key in read or name_key(key) in self._asked_for]
            self._keys = keys
        if len(self._kept) == len(keys):
            return row
        return {key: members[key] for key in self._kept}


def keys_read(schema: Schema, row: Mapping[str, Any]) -> Sequence[str]:
    """The keys that `schema.encode_rows` takes a row's values from, in its order of preference."""
    inputs = [spec.name for spec in schema.inputs]
    if not isinstance(schema, TableInput):
        # Failing its inputs, it takes only an object of one key, such as {"text": "..."}.
        return inputs if schema.has_every_input(row) else list(row)
    if all(name in row for name in schema.columns.names):
        return schema.columns.names
    if schema.table.imported and schema.has_every_input(row):
        return inputs
    return match_names(schema.names, row)
