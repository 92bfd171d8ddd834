"""Which version a number or a hash names."""

import re
from collections.abc import Mapping

from batchproof.errors import BatchproofError, brief

_HASH = re.compile(r"[0-9a-fA-F]{8,64}")


def is_hash(wanted: str) -> bool:
    return _HASH.fullmatch(wanted) is not None


def has_hash(model_hash: str | None, wanted: str) -> bool:
    return model_hash is not None and model_hash.startswith(wanted.lower())


def name_version(
    model: str, wanted: str, hashes: Mapping[str, str | None], preferred: str | None
) -> str:
    """The key of `hashes`, which has each version's hash, oldest first, that `wanted` names.

    The same data gives the same model, so versions may share a hash. It then names `preferred`
    if that is one of them, or else the newest.
    """
    if wanted in hashes:
        return wanted
    if not is_hash(wanted):
        hint = "" if wanted.isdigit() else " Give a number, or at least 8 hex digits of a hash."
        raise BatchproofError(f"Model {model!r} has no version {brief(wanted)}.{hint}")
    matches = [number for number, known in hashes.items() if has_hash(known, wanted)]
    if not matches:
        raise BatchproofError(f"Model {model!r} has no version with the number or hash {wanted}.")
    if len({hashes[number] for number in matches}) > 1:
        raise BatchproofError(
            f"Versions {', '.join(matches)} of {model!r} have hashes that start with {wanted}. "
            "Give more digits."
        )
    return preferred if preferred in matches else matches[-1]
