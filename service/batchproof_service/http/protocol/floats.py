"""What is worked out once for the usual model: one float32 input, which takes any finite number.

JSON has no other numbers, and packing refuses one that is too large for float32. So a request that
a typed decoder takes needs no further check.
"""

import struct
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof_service.models.served import ServedModel

# msgspec searches a struct's fields in turn, which is quadratic when keys come out of order.
_MOST_FIELDS = 256


class Floats:
    """It must not refer to its model, or the model would never be freed."""

    def __init__(self, spec: TensorSpec, model: ServedModel) -> None:
        self.name, self.shape, self.size = spec.name, list(spec.shape), spec.size
        self.dtype = np.dtype("<f4")
        self.pack = struct.Struct(f"<{spec.size}f").pack
        self.as_json = dict.fromkeys(model.datatypes, False)
        self.as_bytes = dict.fromkeys(model.datatypes, True)
        self.instances = _instances_decoder(spec, model)


_KNOWN: WeakKeyDictionary[ServedModel, Floats | None] = WeakKeyDictionary()


def floats_of(model: ServedModel) -> Floats | None:
    try:
        return _KNOWN[model]
    except KeyError:
        spec, *others = model.inputs.values()
        usual = not others and model.input_datatypes[spec.name] == "FP32"
        floats = Floats(spec, model) if usual and model.scorer.schema.takes_any_finite else None
        return _KNOWN.setdefault(model, floats)


def _instances_decoder(spec: TensorSpec, model: ServedModel) -> msgspec.json.Decoder[Any] | None:
    """For `:predict`, where every row is a list of numbers or has exactly the model's columns."""
    schema = model.scorer.schema
    table = model.manifest.table
    if (
        any(c.kind not in ("number", "code") for c in table.columns)
        if table
        else len(spec.shape) != 1
    ):
        return None
    row: Any = list[float]
    if schema.names and spec.size <= _MOST_FIELDS and all(map(_needs_no_escape, schema.names)):
        keys = {f"column_{index}": name for index, name in enumerate(schema.names)}
        fields = [(field, float) for field in keys]
        row |= msgspec.defstruct("Row", fields, rename=keys, forbid_unknown_fields=True, gc=False)
    request = msgspec.defstruct(
        "Request", [("instances", list[row])], forbid_unknown_fields=True, gc=False
    )
    return msgspec.json.Decoder(request)


def _needs_no_escape(name: str) -> bool:
    return name.isprintable() and '"' not in name and "\\" not in name
