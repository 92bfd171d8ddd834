"""Erasing records, so that nothing of them is left and the rest still verifies."""

import gzip
import json
import shutil

import pytest

from batchproof import replay
from tests.decisions import Desk, files, lines, write_lines


@pytest.mark.parametrize("person", [0, 5, 11])
def test_nothing_of_a_person_is_left_and_every_head_holds(keyed, log, sums, heads, cli, person):
    before = lines(log)
    assert cli("forget", log, f"--id=p{person}").out == "Erased 1 record.\n"
    after = lines(log)
    assert set(json.loads(after.pop(person))) <= {"format", "erased", "previous", "key", "chain"}
    assert after == before[:person] + before[person + 1 :]
    result = cli("replay", log, sums, heads)
    assert (result.status, "11 have the same bits" in result.out) == (0, True)
    assert "1 record was erased." in result.out
    assert "no row with the id" in cli("forget", log, f"--id=p{person}").err


def test_all_before_a_time_go_from_compressed_files_too(log, sums, heads, cli):
    time, first = json.loads(lines(log)[8])["time"], files(log)[0]
    (packed := first.with_suffix(".jsonl.gz")).write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    assert cli("forget", log, "--before=2001-01-01").out == "Erased 0 records.\n"
    assert cli("forget", log, "--before", time).out == "Erased 8 records.\n"
    assert b"row_id" not in gzip.decompress(packed.read_bytes()) + files(log)[0].read_bytes()
    result = cli("replay", log, sums, heads)
    assert (result.status, "4 have the same bits" in result.out) == (0, True)


def test_a_server_goes_on_writing_to_the_same_file(sums, tmp_path, cli):
    with Desk(log := tmp_path / "log") as desk:
        desk.ask(sums, [[1, 2, 3], [4, 5, 6]], [7, 8])
        assert cli("forget", log, "--id=8").status == 0
        desk.ask(sums, [[7, 8, 9]])
    found = replay(log, sums, heads=desk.said)
    assert (found.status, found.same, found.log.erased, len(files(log))) == (0, 2, 1, 1)


@pytest.mark.parametrize(
    ("option", "kept"), [("--id", ["a", "b", None]), ("--request-id", [7, "a"])]
)
def test_a_row_id_and_a_request_id_are_not_mixed_up(sums, tmp_path, cli, option, kept):
    with Desk(log := tmp_path / "log") as desk:
        desk.ask(sums, [[1, 2, 3]] * 2, [7, "a"], request="6")
        desk.ask(sums, [[4, 5, 6]], ["b"], request="7")
        desk.ask(sums, [[7, 8, 9]], request="7")
    before = lines(log)
    assert "use --request-id" in cli("forget", log, "--id=6").err
    assert "use --id" in cli("forget", log, "--request-id=a").err
    assert lines(log) == before
    assert cli("forget", log, option, "7").status == 0
    left = [record for record in map(json.loads, lines(log)) if "erased" not in record]
    assert [record.get("row_id") for record in left] == kept


def test_a_dry_run_counts_and_changes_nothing(log, cli):
    before = {path: path.read_bytes() for path in log.iterdir()}
    result = cli("forget", log, "--dry-run", "--before", json.loads(lines(log)[8])["time"])
    assert (result.status, result.out) == (0, "Would erase 8 records.\n")
    assert {path: path.read_bytes() for path in log.iterdir()} == before


def test_a_row_from_a_clock_that_is_ahead_is_not_passed_over(log, cli):
    files(log)[0].write_bytes(files(log)[0].read_bytes().replace(b'"time":"20', b'"time":"29'))
    result = cli("forget", log, "--id=p1")
    assert (result.status, "Some rows may remain" in result.err) == (2, True)


def test_control_erasing_an_edited_record_does_not_hide_the_edit(log, sums, cli):
    files(log)[0].write_bytes(files(log)[0].read_bytes().replace(b'"p1"', b'"q1"'))
    assert cli("forget", log, "--id=q1").status == 0
    assert replay(log, sums).status == 1


def test_only_the_keys_holder_can_erase(keyed, log, sums, cli, monkeypatch):
    before = lines(log)
    with monkeypatch.context() as without:
        without.delenv("BATCHPROOF_LOG_KEY")
        result = cli("forget", log, "--id=p1")
    assert (result.status, "is not set" in result.err, lines(log)) == (2, True, before)
    chain = json.loads(before[1])["chain"].encode()
    before[1] = b'{"format":2,"erased":"%b","chain":"%b"}' % (b"0" * 64, chain)
    write_lines(files(log)[0], before[:4])
    assert replay(log, sums).status == 1


def test_a_torn_line_is_erased_and_an_unread_file_is_named(log, sums, cli):
    files(log)[-1].write_bytes(files(log)[-1].read_bytes()[:-90])
    (log / "backup.zip").write_bytes(b"PK")
    result = cli("forget", log, "--id=p11")
    assert (result.status, "backup.zip was not read" in result.err) == (2, True)
    assert b"p11" not in files(log)[-1].read_bytes()


def test_format_1_is_erased_by_request(root, tmp_path, cli):
    log = shutil.copytree(root / "tests/logs/format-1", tmp_path / "log")
    requests = [json.loads(line)["request_id"] for line in lines(log)]
    assert cli("forget", log, "--request-id", requests[0]).status == 0
    found = replay(log, root / "tests/stored/format-1")
    assert (found.status, found.same) == (0, len(requests) - requests.count(requests[0]))


@pytest.mark.parametrize(
    "options",
    [[], ["--before=31/01/2026"], ["--before=2926-01-31"], ["--id=p1", "--before=2001-01-01"]],
)
def test_an_unclear_request_erases_nothing(log, cli, options):
    before = lines(log)
    assert (cli("forget", log, *options).status, lines(log)) == (2, before)
