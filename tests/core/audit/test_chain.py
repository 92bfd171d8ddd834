"""What the chain of a decision log shows, and what it cannot."""

import bz2
import gzip
import hashlib
import json
import lzma
import re
import shutil

import pytest

from batchproof import BatchproofError, replay
from tests.decisions import Desk, files, lines, write_lines


def rechained(records, key=b""):
    """The chain as docs/reference/decision-log.md defines it."""

    def h(data):
        return hashlib.blake2b(data, digest_size=32, key=key).hexdigest().encode()

    chain = json.loads(records[0])["previous"].encode()
    for line in records:
        body = line.rpartition(b',"chain":')[0]
        chain = h(chain + h(body))
        yield body + b',"chain":"' + chain + b'"}'


def edited(records, at, old, new):
    assert old in records[at]
    return [*records[:at], records[at].replace(old, new), *records[at + 1 :]]


# None of these changes an answer, so running the rows again would find nothing.
EDITS = {
    "backdated": lambda r: edited(r, 1, b'"time":"2', b'"time":"1'),
    "first line backdated": lambda r: edited(r, 0, b'"time":"2', b'"time":"1'),
    "given to another": lambda r: edited(r, 3, b'"row_id":"p', b'"row_id":"q'),
    "an input that rounds alike": lambda r: edited(r, 1, b"0.5,", b"0.500000001,"),
    "passed off as a check": lambda r: edited(r, 1, b'"model"', b'"check":true,"model"'),
    "passed off as format 1": lambda r: edited(r, 3, b'"format":2', b'"format":1'),
    "first passed off as format 1": lambda r: edited(r, 0, b'"format":2', b'"format":1'),
    "a field after the chain": lambda r: [*r[:3], r[3][:-1] + b',"row_id":"q"}'],
    "forged": lambda r: [*r, r[3].replace(b'"row_id":"p', b'"row_id":"q')],
    "repeated": lambda r: [*r, r[3]],
    "removed": lambda r: r[:1] + r[2:],
    "first removed": lambda r: r[1:],
    "swapped": lambda r: [r[0], r[2], r[1], r[3]],
    "garbled": lambda r: [r[0], b"{", *r[2:]],
}


def test_a_whole_log_holds(log, sums, heads, cli):
    result = cli("replay", log, sums, heads)
    assert result.status == 0
    assert result.out.splitlines() == [
        "Replayed 12 decisions: 12 have the same bits, and 0 differ.",
        "The chain of 12 records holds, checked with no key and 3 published heads.",
    ]
    assert list(rechained(lines(log))) == lines(log)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_breaks_the_chain_at_its_place(log, sums, cli, edit):
    write_lines(files(log)[-1], EDITS[edit](lines(log)[-4:]))
    result = cli("replay", log, sums)
    assert (result.status, "0 differ." in result.out) == (1, True)
    assert re.search(f"The log was altered.*\n  {files(log)[-1].name}", result.out)


@pytest.mark.parametrize(
    "hide",
    [lambda r: r[:-1], lambda r: [], lambda r: rechained(EDITS["backdated"](r))],
    ids=["the last line", "the last file", "a chain made again"],
)
def test_only_a_head_shows_a_lost_end_or_a_new_chain(log, sums, heads, cli, hide):
    write_lines(files(log)[-1], hide(lines(log)[-4:]))
    assert cli("replay", log, sums).status == 0
    result = cli("replay", log, sums, heads)
    assert (result.status, "published a head for record 4" in result.out) == (1, True)


def test_records_after_the_last_head_are_not_vouched_for(log, sums, heads, cli):
    last = lines(log)[-4:]
    write_lines(files(log)[-1], rechained([*last, last[-1]]))
    result = cli("replay", log, sums, heads)
    assert (result.status, "covers the last 1 record of" in result.out) == (2, True)


def test_heads_are_found_in_what_a_log_collector_keeps(log, sums):
    said = log.with_name("server.log")
    wrapped = "".join(f"web-1 | {json.dumps({'log': x})}\n" for x in said.read_text().splitlines())
    (kept := said.with_suffix(".gz")).write_bytes(gzip.compress(wrapped.encode()))
    assert replay(log, sums, heads=kept).log.heads == 3
    with pytest.raises(BatchproofError, match="decision log head"):
        replay(log, sums, heads=files(log)[0])


def test_a_keyed_chain_cannot_be_made_again_without_the_key(keyed, log, sums):
    assert list(rechained(lines(log), hashlib.blake2b(b"a secret").digest())) == lines(log)
    assert replay(log, sums).status == 0
    last = lines(log)[-4:]
    write_lines(files(log)[-1], rechained(last))
    assert replay(log, sums).status == 1
    write_lines(files(log)[-1], rechained([re.sub(rb'"key":"\w+",', b"", x) for x in last]))
    assert replay(log, sums).status == 2
    write_lines(files(log)[-1], [x.replace(b'"format":2', b'"format":1') for x in last])
    assert replay(log, sums).status == 2


@pytest.mark.parametrize(
    ("key", "words"), [(None, "is not set"), ("other", "another key"), (" ", "set, and empty")]
)
def test_the_wrong_key_is_not_taken_for_an_edit(keyed, log, sums, cli, monkeypatch, key, words):
    monkeypatch.delenv("BATCHPROOF_LOG_KEY")
    if key:
        monkeypatch.setenv("BATCHPROOF_LOG_KEY", key)
    result = cli("replay", log, sums)
    assert (result.status, words in result.out + result.err) == (2, True)


@pytest.mark.parametrize(("ending", "packer"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_rotated_files_are_read(log, sums, heads, cli, ending, packer):
    first, second, third = files(log)
    (log / f"{first.name}.2.{ending}").write_bytes(packer.compress(first.read_bytes()))
    first.unlink()
    second.write_bytes(b"\xef\xbb\xbf" + second.read_bytes().replace(b"\n", b"\r\n"))
    second.rename(f"{second}.1")
    (log / "old").mkdir()
    third.rename(log / "old" / third.name)
    result = cli("replay", log, sums, heads)
    assert (result.status, "12 have the same bits" in result.out) == (0, True)


def cut_short(path):
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes())[:-6])
    path.unlink()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda f: f[0].unlink(), "Records are missing before"),
        (lambda f: f[1].unlink(), "Records are missing before"),
        (lambda f: write_lines(f[1], f[1].read_bytes().splitlines()[:-1]), "has lost its end"),
        (lambda f: f[2].rename(f[2].with_name("a.tar")), "a.tar was not read"),
        (lambda f: f[2].write_bytes(b"\x28\xb5\x2f\xfd"), "1 line is damaged. Unless it ends"),
        (lambda f: cut_short(f[2]), "was not read to its end"),
        (lambda f: shutil.copy(f[2], f"{f[2]}.bak"), ".bak was not read: it repeats"),
    ],
)
def test_what_is_missing_or_unread_is_reported(log, sums, cli, harm, words):
    harm(files(log))
    result = cli("replay", log, sums)
    assert (result.status, words in result.out, "holds" in result.out) == (2, True, False)


def test_a_torn_last_line_is_no_alarm(log, sums, cli):
    files(log)[-1].write_bytes(files(log)[-1].read_bytes()[:-9])
    result = cli("replay", log, sums)
    assert (result.status, "11 have" in result.out, "cut short" in result.out) == (0, True, True)


@pytest.mark.parametrize("copy_and_truncate", [False, True])
def test_a_file_that_is_rotated_while_in_use_keeps_one_chain(sums, tmp_path, copy_and_truncate):
    with Desk(tmp_path / "log") as desk:
        desk.ask(sums, [[1, 2, 3]])
        (file,) = files(tmp_path / "log")
        if copy_and_truncate:
            shutil.copy(file, f"{file}.1")
            file.write_bytes(b"")
        else:
            file.rename(f"{file}.1")
        desk.ask(sums, [[4, 5, 6]])
    found = replay(tmp_path / "log", sums, heads=desk.said)
    assert (found.status, found.same) == (0, 2)


def test_a_newer_log_is_not_misread(log, sums, cli):
    (log / "z.jsonl").write_text('{"format":3,"more":1}\n')
    assert "Upgrade batchproof" in cli("replay", log, sums).err
