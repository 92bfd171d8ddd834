"""Reading a decision log a line at a time, and checking on the way that it is whole."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchproof.audit.files import COMPRESSED, DAMAGED, cannot_read, find_files, open_file
from batchproof.audit.heads import HEAD, read_heads
from batchproof.audit.record import (
    SEAL,
    START,
    Chain,
    Erased,
    Record,
    decode,
    is_torn,
    stated_chain,
)
from batchproof.errors import BatchproofError, counted

EXAMPLES = 10


@dataclass
class Integrity:
    """What reading a log showed about the log itself."""

    records: int = 0
    erased: int = 0
    unchained: int = 0  # records of format 1
    keyed: bool = False
    heads: int = 0  # that were published, and looked for
    breaks: int = 0
    broken: list[str] = field(default_factory=list)  # the first of the breaks
    unchecked: list[str] = field(default_factory=list)  # what is missing, unread or unproven
    torn: list[str] = field(default_factory=list)
    recovered: list[str] = field(default_factory=list)  # files that a later start closed

    @property
    def status(self) -> int:
        if self.breaks:
            return 1
        return 2 if self.unchecked else 0

    def add_break(self, sentence: str) -> None:
        self.breaks += 1
        if len(self.broken) < EXAMPLES:
            self.broken.append(sentence)


class Log:
    """Iterate over it once for the records. `integrity` is complete when they end."""

    def __init__(self, path: Path, server_logs: Sequence[Path] = ()) -> None:
        self._chain = Chain()
        self._files, unread = find_files(path)
        published = read_heads(server_logs)
        if server_logs and not (published.heads or published.unclosed):
            raise BatchproofError(
                f'There is no "{HEAD}" event in {", ".join(map(str, server_logs))}. Give what the '
                "server wrote to its stderr."
            )
        self._published, self._needs_heads = published.heads, bool(server_logs)
        unclosed = [
            f"{name} was never closed, so its end may be missing. Stop its server or, if that "
            "died, start one on this folder and give its log too."
            for name in published.unclosed
        ]
        self.integrity = Integrity(
            keyed=bool(self._chain.key),
            heads=len(published.heads),
            unchecked=unread + unclosed,
            recovered=published.recovered,
        )
        self._first: dict[bytes, str] = {}  # the file that starts with each chain
        self._follows: dict[str, bytes] = {}  # the chain that each file goes on from
        self._last = {START}

    def __iter__(self) -> Iterator[Record]:
        for name, path in self._files.items():
            yield from self._read(name, path)
        for name, previous in self._follows.items():
            if previous not in self._last:
                self.integrity.unchecked.append(
                    f"Records are missing before {name}: the file that it follows is not here, "
                    "or has lost its end."
                )
        for name, records in {h.file: h.records for h in self._published.values()}.items():
            self.integrity.add_break(
                f"The server published a head for record {records:,} of {name}, and no line has it."
            )

    def _read(self, name: str, path: Path) -> Iterator[Record]:
        found, chain = self.integrity, self._chain
        head, checkable = b"", True  # A file of format 1 never has a head.
        damaged = unchained = unproven = 0
        for place, line in self._lines(name, path):
            if (entry := decode(line, place)) is None:
                if is_torn(line):
                    found.torn.append(place)
                else:
                    damaged += 1
                continue
            if entry.format == 1 and not head:
                unchained += 1
            else:
                stated = stated_chain(line)
                if not head:
                    if (original := self._first.setdefault(stated, name)) != name:
                        found.unchecked.append(f"{name} was not read: it repeats {original}.")
                        return
                    head, checkable = self._begin(name, entry, unchained)
                digest = entry.erased.encode() if isinstance(entry, Erased) else chain.digest(line)
                if checkable and not line.rstrip().endswith(SEAL % chain.hash(head + digest)):
                    found.add_break(f"{place} was changed or added, or the line before it is gone.")
                head = stated or START
            unproven = 0 if self._published.pop(head, None) else unproven + 1
            if isinstance(entry, Erased):
                found.erased += 1
            else:
                found.records += 1
                yield entry
        self._last.add(head)
        found.unchained += unchained
        if damaged:
            said = f"In {name}, {counted(damaged, 'line is', 'lines are')} damaged."
            if not head:
                said += f" Unless it ends in {', '.join(COMPRESSED)}, a file is read as text."
            found.unchecked.append(said)
        if unchained and found.keyed:
            found.unchecked.append(f"{name} was not checked: it is in format 1, which has no key.")
        if unproven and self._needs_heads:
            last = counted(unproven, "record")
            found.unchecked.append(f"No published head covers the last {last} of {name}.")

    def _begin(self, name: str, first: Record | Erased, unchained: int) -> tuple[bytes, bool]:
        """The chain that a file goes on from, and whether it can be checked."""
        if unchained:
            self.integrity.add_break(f"{name} has lines of format 1 before its chain begins.")
        if not first.previous:  # Its true first line is gone, so this one will fail.
            return START, True
        self._follows[name] = first.previous.encode()
        if problem := self._chain.key_problem(first.key):
            self.integrity.unchecked.append(f"{name} was not checked: it {problem}.")
        return self._follows[name], not problem

    def _lines(self, name: str, path: Path) -> Iterator[tuple[str, bytes]]:
        try:
            with open_file(path) as file:
                for number, line in enumerate(file, start=1):
                    if not line.isspace():
                        yield f"{name}, line {number}", line.removeprefix(BOM_UTF8)
        except DAMAGED as error:
            self.integrity.unchecked.append(cannot_read(name, error))
