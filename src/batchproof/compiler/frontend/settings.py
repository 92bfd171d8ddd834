"""A hub model's JSON files, read so that a setting which export does not know is refused."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from batchproof.errors import BatchproofError, brief

Name = TypeVar("Name")


def read_json(path: Path) -> Any:
    """A file that is absent has no settings."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def check_settings(
    settings: Mapping[str, Any],
    where: str,
    known: Collection[str],
    only: Mapping[str, Any] | None = None,
) -> None:
    """`known` are followed, or change no answer. Those of `only` may have just the value there.

    A null is a setting that was not made.
    """
    only = only or {}
    for key, value in settings.items():
        if value is not None and key not in known and (key not in only or value != only[key]):
            raise unknown_setting(where, key, value)


def unknown_setting(where: str, key: str, value: object) -> BatchproofError:
    return BatchproofError(
        f"{where} has a setting that export cannot follow: {key} = {brief(value, 120)}. "
        "Write the whole model as ONNX, and export that file."
    )


def class_names(config: Mapping[str, Any]) -> list[str]:
    """Those of a transformers model, which leaves them out of its file if they are the default."""
    default = {index: f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    labels = config.get("id2label") or default
    return kept_apart([labels[key] for key in sorted(labels, key=int)])


def kept_apart(names: Sequence[Name]) -> list[Name | str]:
    """Classes that share a name, as ImageNet's two cranes do, each get their index after it."""
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def pickled(name: str) -> BatchproofError:
    return BatchproofError(
        f"{name} has no safetensors file, and a pickle is never opened. If you trust the model, "
        "load it and save it again with save_pretrained()."
    )
