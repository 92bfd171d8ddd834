"""The lines of a decision log, and the chain that binds each to those before it.

    digest = H(the line, up to its `,"chain":`)
    chain  = H(the chain before it + digest)

H is BLAKE2b of 256 bits, in hex. An erased line keeps its digest and its chain, so the chain stays
whole. A record's salt goes with the rest of it, so no guess at the row can be tried on that digest.
"""

import hashlib
import os
from typing import Any

import msgspec

from batchproof.bundle.folder import MANIFEST, Bundle, sha256
from batchproof.errors import BatchproofError

FORMAT = 2
KEY_VARIABLE = "BATCHPROOF_LOG_KEY"
# What comes before a process's first record.
START = b"0" * 64

# A line's last field, as it is written.
SEAL = b',"chain":"%b"}'
_SEAL_BYTES = len(SEAL % START)

NOT_SENT = msgspec.Raw()


class Record(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One row's decision. A float is written with the digits that give back its bits."""

    format: int
    time: str
    request_id: str
    row: int  # its place in the request
    row_id: str | int | None = None
    check: bool = False
    # In a file's first line: the chain before it, and which key was used.
    previous: str | None = None
    key: str | None = None
    model: str
    version: str
    in_service: bool = True  # False if the request named a version that did not get the traffic
    hash: str
    manifest: str | None = None  # its SHA-256, which covers all that the model's hash does not
    runtime: str | None = None  # for a float32 model, whose bits depend on it
    sent: msgspec.Raw = NOT_SENT
    prompt_name: str | None = None
    inputs: dict[str, Any] | None = None  # by tensor, in place of `sent`; null is a missing value
    outputs: dict[str, Any]
    explain_class: str | int | None = None
    reasons: list[dict[str, Any]] | None = None
    explained: dict[str, Any] | None = None
    salt: str | None = None

    @property
    def id(self) -> str:
        """Whose decision it is."""
        return self.request_id if self.row_id is None else str(self.row_id)

    def sent_row(self) -> Any:
        return msgspec.json.decode(self.sent)


class Erased(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is left of a record that was forgotten."""

    format: int
    erased: str  # the record's digest
    previous: str | None = None
    key: str | None = None
    chain: str


class Chain:
    """H, with the key of the environment if there is one."""

    def __init__(self) -> None:
        secret = os.environ.get(KEY_VARIABLE)
        if secret is not None and not secret.strip():
            raise BatchproofError(f"{KEY_VARIABLE} is set, and empty. Give it a key, or unset it.")
        # BLAKE2b takes a key of at most 64 bytes.
        key = hashlib.blake2b(os.fsencode(secret.strip())).digest() if secret else b""
        self._start = hashlib.blake2b(digest_size=32, key=key)
        self.key = self.hash(b"key")[:16].decode() if secret else None

    def hash(self, data: bytes) -> bytes:
        state = self._start.copy()
        state.update(data)
        return state.hexdigest().encode()

    def digest(self, line: bytes) -> bytes:
        return self.hash(line.rstrip()[:-_SEAL_BYTES])

    def key_problem(self, key: str | None) -> str | None:
        """Why a file that was written with this key cannot be checked or changed."""
        if key == self.key:
            return None
        if self.key is None:
            return f"was written with a key, and {KEY_VARIABLE} is not set"
        return f"was written with {'another' if key else 'no'} key, not that of {KEY_VARIABLE}"


class _Header(msgspec.Struct):
    format: int


_RECORD = msgspec.json.Decoder(Record)
_ERASED = msgspec.json.Decoder(Erased)
_OURS = b'{"format":%d,' % FORMAT


def decode(line: bytes, place: str) -> Record | Erased | None:
    """None if the line is damaged."""
    try:
        if line.startswith(_OURS + b'"erased":'):
            return _ERASED.decode(line)
        if line.startswith(_OURS):
            return _RECORD.decode(line)
        if (format := msgspec.json.decode(line, type=_Header).format) <= FORMAT:
            return _RECORD.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    raise BatchproofError(
        f"{place} is in log format {format}, and this batchproof reads up to format {FORMAT}. "
        "Upgrade batchproof."
    )


def is_torn(line: bytes) -> bool:
    """Whether a crash can have left this: a record's beginning and, after a power cut, zeros."""
    return not line.endswith(b"\n") and b'{"format":'.startswith(line.rstrip(b"\0")[:10])


def stated_chain(line: bytes) -> bytes:
    return line.rstrip().removesuffix(b'"}')[-len(START) :]


def manifest_hash(bundle: Bundle) -> str:
    return sha256((bundle.path / MANIFEST).read_bytes())
