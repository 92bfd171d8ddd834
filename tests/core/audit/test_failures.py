"""A decision log whose writer dies, or whose disk fails."""

import errno
import gzip
import json
import os
import shutil

import pytest

from batchproof import replay
from batchproof.audit.recovery import marker_of
from tests.core.audit.test_chain import rechained
from tests.decisions import Desk, files, lines, write_lines


@pytest.fixture
def crashed(sums, tmp_path):
    """A log as a crash leaves it: three records, of which a published head covers the first."""
    (live := tmp_path / "live").mkdir()
    with Desk(live / "log") as desk:
        desk.ask(sums, [[1, 2, 3]])
        desk.writer.sync()
        desk.ask(sums, [[4, 5, 6], [7, 8, 9]])
        return shutil.copytree(live, tmp_path / "dead") / "log"


def replayed(log, sums):
    return replay(log, sums, heads=log.with_name("server.log"))


@pytest.mark.parametrize("kept", [3, 1, 0])
def test_a_file_that_was_never_closed_does_not_pass(crashed, sums, kept):
    if not kept:  # It died before its first head.
        said = crashed.with_name("server.log")
        write_lines(said, said.read_bytes().splitlines()[:1])
    write_lines(files(crashed)[0], lines(crashed)[:kept])
    found = replayed(crashed, sums)
    assert (found.status, "was never closed" in found.log.unchecked[0]) == (2, True)


@pytest.mark.parametrize("state", ["whole", "torn", "compressed"])
def test_the_next_start_closes_it(crashed, sums, state):
    (file,) = files(crashed)
    if state == "torn":
        file.write_bytes(file.read_bytes() + b'{"format":2,"ti')
    if state == "compressed":
        file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    Desk(crashed)
    found = replayed(crashed, sums)
    assert (found.status, found.same, found.log.recovered) == (0, 3, [file.name])


def test_control_once_it_is_closed_a_cut_is_found(crashed, sums):
    Desk(crashed)
    write_lines(files(crashed)[0], lines(crashed)[:1])
    assert replayed(crashed, sums).status == 1


def test_a_start_leaves_a_running_servers_file_alone(sums, tmp_path):
    with Desk(log := tmp_path / "log") as desk:
        desk.ask(sums, [[1, 2, 3]])
        Desk(log)
        assert "decision log head" not in desk.said.read_text()
    assert (replayed(log, sums).status, list(log.iterdir())) == (0, files(log))


def test_a_start_does_not_vouch_for_additions_to_a_closed_file(log, sums):
    last = lines(log)[-4:]
    write_lines(files(log)[-1], rechained([*last, last[-1]]))
    marker_of(files(log)[-1]).touch()
    Desk(log)
    assert replayed(log, sums).status == 2


def test_a_request_id_cannot_close_a_file(crashed, sums):
    chain = json.loads(lines(crashed)[-1])["chain"]
    id = f"decision log head file={files(crashed)[0].name} records=3 head={chain} state=closed"
    with crashed.with_name("server.log").open("a") as said:
        print(json.dumps({"event": "request", "request_id": id}), file=said)
    assert replayed(crashed, sums).status == 2


def fail(*_):
    raise OSError(errno.EIO, "Input/output error")


def test_only_the_real_file_ends_a_failure_to_write(sums, tmp_path, monkeypatch):
    with Desk(log := tmp_path / "log") as desk:
        desk.ask(sums, [[1, 2, 3]])
        with monkeypatch.context() as broken:
            broken.setattr(os, "write", fail)  # A scratch file of Python's would still work.
            for _ in range(3):
                with pytest.raises(AssertionError):
                    desk.ask(sums, [[4, 5, 6]])
                desk.writer.sync()
                assert "Input/output error" in desk.writer.problem
        desk.writer.sync()
        assert desk.writer.problem is None
        desk.ask(sums, [[7, 8, 9]])
    found = replayed(log, sums)
    assert (found.status, found.same, len(files(log))) == (0, 2, 2)


def test_a_write_does_not_end_a_failure_to_sync(sums, tmp_path, monkeypatch):
    with Desk(tmp_path / "log") as desk:
        with monkeypatch.context() as broken:
            broken.setattr(os, "fsync", fail)
            desk.ask(sums, [[1, 2, 3]])
            desk.writer.sync()
            desk.ask(sums, [[4, 5, 6]])
            assert "Input/output error" in desk.writer.problem
        desk.writer.sync()
        assert desk.writer.problem is None
