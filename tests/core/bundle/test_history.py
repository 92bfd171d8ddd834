import json
import os
import shutil
import subprocess
import sys

import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.disk import locked
from batchproof.bundle.folder import name_version, open_bundle, promote, versions, write_bundle
from batchproof.bundle.history import read_history
from tests.graphs import export, simple

# Dies, with no clean-up, just before its Nth rename.
DYING_WRITER = """
import itertools, os, pathlib, sys
from batchproof.bundle.folder import open_bundle, write_bundle
model, renames = pathlib.Path(sys.argv[1]), itertools.count(1)
bundle = open_bundle(model).in_memory()
sys.addaudithook(
    lambda event, arguments: event == "os.rename"
    and str(arguments[0]).startswith(str(model))
    and next(renames) == int(sys.argv[2])
    and os._exit(9)
)
write_bundle(model, bundle.manifest, bundle.held)
"""


# Exits with 3 if the lock is held. Root may write to any file, so it first becomes another user.
OTHER_USERS_LOCK = """
import fcntl, os, pathlib, sys
from batchproof.bundle.disk import locked
os.chdir(sys.argv[1])
if os.getuid() == 0:
    os.setuid(65534)
try:
    with locked(pathlib.Path("lock"), wait=False):
        pass
except BlockingIOError:
    sys.exit(3)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = tmp_path_factory.mktemp("original")
    for factor in (1.0, 2.0, 3.0):
        export(simple(1, "y = Mul(x, k)", k=factor), model)
    return model


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "m")


def write_again(model):
    bundle = open_bundle(model / "1").in_memory()
    return write_bundle(model, bundle.manifest, bundle.held).version


def test_a_deleted_versions_number_is_not_given_out_again(model):
    shutil.rmtree(model / "3")
    assert write_again(model) == "4"


@pytest.mark.parametrize(
    ("touch", "next_one"), [(write_again, "5"), (lambda m: promote(m, "1"), "4")]
)
def test_versions_with_no_history_are_recorded_at_the_first_change(model, touch, next_one):
    (model / "history.json").unlink()
    touch(model)
    for path in versions(model)[1:]:
        shutil.rmtree(path)
    assert write_again(model) == next_one


def test_a_name_that_something_else_took_is_passed_over(model):
    (model / "4").write_text("notes")
    assert write_again(model) == "5"


@pytest.mark.parametrize(("rename", "next_one"), [(1, "4"), (2, "5")])
def test_a_killed_writer_leaves_no_lock_and_loses_no_promotion(model, rename, next_one):
    promote(model, "2")
    command = [sys.executable, "-c", DYING_WRITER, model, str(rename)]
    assert subprocess.run(command, check=False).returncode == 9
    assert (write_again(model), open_bundle(model).version) == (next_one, "2")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no user ids")
def test_a_lock_works_for_a_user_who_cannot_write_to_its_file(tmp_path):
    command = [sys.executable, "-c", OTHER_USERS_LOCK, tmp_path]
    tmp_path.chmod(0o755)
    with locked(tmp_path / "lock"):
        (tmp_path / "lock").chmod(0o444)
        assert subprocess.run(command, check=False).returncode == 3
    assert subprocess.run(command, check=False).returncode == 0


def test_load_predict_and_inspect_follow_the_promotion(cli, model, tmp_path):
    assert load(model).version == "3"
    for version in "21":
        assert f"Promoted m version {version}" in cli("promote", model, version).out
    assert (write_again(model), load(model).version, load(model / "4").version) == ("4", "1", "4")
    (tmp_path / "rows.csv").write_text("x\n1\n")
    assert "m version 1," in cli("predict", model, tmp_path / "rows.csv").err

    shutil.rmtree(model / "3")
    shown = cli("inspect", model).out
    assert shown.startswith("m, version 1")
    first, second, third, fourth = shown.splitlines()[-4:]
    history = read_history(model)
    assert first.endswith(f"promoted  {history.promoted.time:%F %T}")
    assert second.endswith(f"{history.promotions[0].time:%F %T}")
    assert third.endswith(f"{history.written[2].time:%F %T}  missing")
    assert fourth.endswith("waiting")


def test_a_promotion_records_who_and_why(cli, model, monkeypatch):
    monkeypatch.setenv("LOGNAME", "risk")
    cli("promote", model, "2", "--why", "Committee of 3 März")
    (stored,) = json.loads((model / "history.json").read_bytes())["promotions"]
    assert (stored["by"], stored["why"]) == ("risk", "Committee of 3 März")
    assert "version 2  by risk  Committee of 3 März" in cli("inspect", model).out


def test_reading_writes_nothing(cli, model):
    for name in ("history.json", ".history.lock"):
        (model / name).unlink()
    os.utime(model / "1" / "manifest.json", (0, 0))
    assert "1970-01-01 00:00:00 (file date)" in cli("inspect", model).out
    assert sorted(model.iterdir()) == versions(model)


def test_a_hash_names_a_version(cli, model):
    whole = open_bundle(model / "1").model_hash
    for wanted in (whole, whole[:8], whole[:9].upper()):
        assert load(model / wanted).version == "1"
    assert "version 1," in cli("promote", model, whole[:8]).out
    write_again(model)
    assert load(model / whole).version == "1"
    promote(model, "2")
    assert load(model / whole).version == "4"


def test_a_number_comes_before_a_hash_and_a_shared_prefix_is_refused():
    hashes = {"1": "12345678aa", "2": "12345678bb"}
    assert name_version("m", "12345678", hashes | {"12345678": None}, None) == "12345678"
    assert name_version("m", "12345678a", hashes, "2") == "1"
    with pytest.raises(BatchproofError, match="more digits"):
        name_version("m", "12345678", hashes, "2")


@pytest.mark.parametrize(
    ("folder", "version", "message"),
    [
        ("", "9", "no version '9'"),
        ("", "../m/1", "at least 8 hex digits"),
        ("", "abcdef12", "no version with the number or hash"),
        ("", "2", "does not match the hash"),
        ("", "3", "not the model that was given that number"),
        ("1", "1", "is one version"),
        ("nothing", "1", "no model at"),
    ],
)
def test_a_refused_promotion_says_why_and_changes_nothing(cli, model, folder, version, message):
    (model / "2" / "model.onnx").write_bytes(b"cut short")
    shutil.copytree(model / "1", model / "3", dirs_exist_ok=True)
    result = cli("promote", model / folder, version)
    assert (result.status, message in result.err) == (2, True)
    assert read_history(model).promoted is None


def test_no_version_stands_in_for_the_promoted_one(model):
    promote(model, "2")
    shutil.rmtree(model / "2")
    with pytest.raises(BatchproofError, match="is missing"):
        load(model)
    shutil.copytree(model / "3", model / "2")
    with pytest.raises(BatchproofError, match="holds another model"):
        load(model)
    promote(model, "1")
    assert load(model).version == "1"


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "restore it"), ('{"format": 1}', "restore it"), ('{"format": 2}', "Upgrade")],
)
def test_a_history_that_cannot_be_read_is_not_guessed_or_overwritten(model, text, message):
    (model / "history.json").write_text(text)
    for action in (load, write_again, lambda model: promote(model, "1")):
        with pytest.raises(BatchproofError, match=message):
            action(model)
    assert load(model / open_bundle(model / "2").model_hash).version == "2"


def test_a_history_in_format_1_is_followed(model):
    record = {"version": "2", "hash": load(model / "2").model_hash, "time": "2026-01-02T03:04:05Z"}
    gone = record | {"version": "7", "hash": None, "found": True}
    stored = {"format": 1, "written": [record, gone], "promotions": [record]}
    (model / "history.json").write_text(json.dumps(stored))
    assert (write_again(model), load(model).version) == ("8", "2")
