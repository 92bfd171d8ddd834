"""The newest of a stream of sums, and how workers show theirs to each other."""

import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from batchproof_service.models.drift.sums import Sums, add

# Another worker's rows no longer count as recent if they are this much older than the newest.
_STALE_SECONDS = 600


class Bucket(NamedTuple):
    time: float  # when its last rows were added
    sums: Sums


class Window:
    """The fewest of the newest buckets that hold `rows` rows between them."""

    def __init__(self, rows: int, bucket_rows: int, buckets: Iterable[Bucket] = ()) -> None:
        self._rows, self._bucket_rows = rows, bucket_rows
        self.buckets: deque[Bucket] = deque()
        for bucket in buckets:
            self.push(bucket)

    def push(self, new: Bucket) -> None:
        buckets = self.buckets
        if buckets and buckets[-1].sums["rows"] < self._bucket_rows:
            new = Bucket(new.time, add([buckets.pop().sums, new.sums]))
        buckets.append(new)
        while sum(old.sums["rows"] for old in buckets) - buckets[0].sums["rows"] >= self._rows:
            buckets.popleft()

    def total(self) -> Sums:
        return add([bucket.sums for bucket in self.buckets])


def share(folder: Path, kind: str, buckets: Iterable[Bucket]) -> None:
    folder.mkdir(exist_ok=True)
    draft = folder / f"{os.getpid()}.draft"
    draft.write_bytes(msgspec.msgpack.encode(list(buckets), enc_hook=lambda x: x.tolist()))
    draft.replace(draft.with_suffix(f".{kind}"))


def gather(folder: Path, kind: str) -> list[Bucket]:
    """What all workers have shared of late, oldest first."""
    workers = [msgspec.msgpack.decode(path.read_bytes()) for path in folder.glob(f"*.{kind}")]
    newest = max((buckets[-1][0] for buckets in workers), default=0)
    recent = [
        Bucket(time, {name: np.array(value) for name, value in sums.items()})
        for buckets in workers
        if buckets[-1][0] > newest - _STALE_SECONDS
        for time, sums in buckets
    ]
    return sorted(recent, key=lambda bucket: bucket.time)
