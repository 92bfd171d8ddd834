"""`models/NAME/history.json`: every number that was ever given out, and every promotion."""

import getpass
import os
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec

from batchproof.bundle.disk import locked, pretty_json, replace_durably
from batchproof.errors import BatchproofError, first_line

# Files, not folders: to Triton, a model's folders are its versions.
HISTORY = "history.json"
_LOCK = ".history.lock"
_FORMAT = 1

_Number = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,255}\Z")]
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Written(msgspec.Struct, frozen=True, omit_defaults=True):
    version: _Number
    hash: str | None  # None if its manifest could not be read
    time: _Time
    found: bool = False  # Something else put it there, so the time is its files' date.


class Promotion(msgspec.Struct, frozen=True, omit_defaults=True):
    version: _Number
    hash: str
    time: _Time
    by: str | None = None  # the account that asked for it
    why: str | None = None


class History(msgspec.Struct, frozen=True):
    format: int
    written: tuple[Written, ...]
    promotions: tuple[Promotion, ...]

    @property
    def promoted(self) -> Promotion | None:
        return self.promotions[-1] if self.promotions else None

    @property
    def last_number(self) -> int:
        return max((int(record.version) for record in self.written), default=0)

    def with_written(self, *records: Written) -> "History":
        return msgspec.structs.replace(self, written=(*self.written, *records))

    def with_promotion(self, promotion: Promotion) -> "History":
        return msgspec.structs.replace(self, promotions=(*self.promotions, promotion))

    def waits(self, version: str) -> bool:
        """Whether a version is newer than the promoted one, and has never had its turn."""
        if self.promoted is None or int(version) <= int(self.promoted.version):
            return False
        return all(promotion.version != version for promotion in self.promotions)


NO_HISTORY = History(_FORMAT, (), ())


class _Header(msgspec.Struct):
    format: int


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have only a number.
        return f"uid {os.getuid()}"


def read_history(model: Path) -> History:
    """This takes no lock and writes nothing, so the folder may be read-only."""
    path = model / HISTORY
    try:
        text = path.read_bytes()
        if (stored := msgspec.json.decode(text, type=_Header).format) > _FORMAT:
            raise BatchproofError(
                f"{path} is in format {stored}, and this batchproof reads up to format "
                f"{_FORMAT}. Upgrade batchproof."
            )
        return msgspec.json.decode(text, type=History)
    except (FileNotFoundError, NotADirectoryError):
        return NO_HISTORY
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BatchproofError(
            f"Cannot read {path}: {first_line(error)}. It says which version is promoted and "
            "which numbers are taken, so restore it from a copy."
        ) from error


def history_lock(model: Path) -> AbstractContextManager[None]:
    """Hold this from reading a history until it is saved."""
    return locked(model / _LOCK)


def save_history(model: Path, history: History) -> None:
    replace_durably(model / HISTORY, pretty_json(history))
