"""The log keeps what the model read of a row, however the row spells it, and nothing else."""

import json

import msgspec
import pytest

from batchproof.audit.column_filter import ColumnFilter
from batchproof.bundle.manifest import Column, Table, TensorSpec
from batchproof.schema import schema_for

SPECS = [TensorSpec("x", "float32", (2,))]
COLUMNS = Column("net_pay", "number"), Column("age", "number")
NAMED = schema_for(SPECS, Table(COLUMNS, "", (), (), True))


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("schema", "read", "others"),
    [
        (NAMED, {"age": 1, "net_pay": 2}, {"ssn": 3, "Age": 4, "x": [5, 6]}),
        (NAMED, {"AGE": 1, "net-pay": 2}, {"ssn": 3}),
        (NAMED, {"x": [1, 2]}, {"age": 3}),
        (schema_for(SPECS, None), {"x": [1, 2]}, {"person": {"ssn": 3}}),
    ],
)
def test_what_is_kept_is_what_was_read(schema, read, others, as_json):
    columns = ColumnFilter(schema, ["years employed"])
    for asked_for in ({}, {"Years_Employed": 7}, {}):
        row = others | read | asked_for
        kept = columns.apply(msgspec.Raw(json.dumps(row)) if as_json else row)
        kept = json.loads(msgspec.json.encode(kept))
        assert kept == read | asked_for
        assert schema.encode_rows([kept])["x"].tobytes() == schema.encode_rows([row])["x"].tobytes()
