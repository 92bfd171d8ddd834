import pytest

from batchproof.audit import writer
from tests.decisions import Desk


@pytest.fixture
def sums(models):
    return models / "sums"


@pytest.fixture
def keyed(monkeypatch):
    monkeypatch.setenv("BATCHPROOF_LOG_KEY", "a secret")


@pytest.fixture
def log(sums, tmp_path, monkeypatch):
    """Three files of four records, with the ids p0 to p11. Ask for `keyed` before it."""
    monkeypatch.setattr(writer, "FILE_BYTES", 1)
    with Desk(tmp_path / "log") as desk:
        for numbers in (range(4), range(4, 8), range(8, 12)):
            desk.ask(sums, [[100 + n, 0.5, 0] for n in numbers], [f"p{n}" for n in numbers])
    return tmp_path / "log"


@pytest.fixture
def heads(log):
    return f"--heads={log.with_name('server.log')}"
