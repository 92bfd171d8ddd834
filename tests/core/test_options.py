"""No command drops an option, or a variable, without a word."""

import subprocess
import sys

import pytest

from batchproof import BatchproofError
from batchproof.cli import serve
from batchproof_service import create_app


@pytest.fixture
def parsed(cli, monkeypatch):
    """What `serve` would be run with."""

    def parse(*words):
        seen = []
        monkeypatch.setattr(serve, "run", seen.append)
        assert cli("serve", *words).status == 0
        return seen[0]

    return parse


@pytest.mark.parametrize(
    "words",
    [
        "forget log --id a --id b",
        "replay log models --against 1 --against 2",
        "serve --port 1 --port 2",
        "serve --access-log --access-log=false",
        "train a.csv --out m --target a --target b",
        "predict m a.csv --out a.csv --out b.csv",
        "evaluate m a.csv --weight a --weight b",
        "promote m 1 --why a --why b",
        "export a.onnx --calibrate a.csv --calibrate b.csv",
        "verify a.onnx --shape x=1 --shape x=2",
    ],
)
def test_a_second_value_does_not_replace_the_first(cli, words):
    result = cli(*words.split())
    assert (result.status, "is given twice" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("words", "folder", "on"),
    [
        ("--access-log mine", "mine", True),
        ("mine --access-log", "mine", True),
        ("--access-log False mine", "mine", False),
        ("--access-log=true", "models", True),
        ("mine --root-path=", "mine", False),
    ],
)
def test_a_switch_does_not_take_the_folder_for_its_value(parsed, words, folder, on):
    args = parsed(*words.split())
    assert (args.models.name, args.access_log) == (folder, on)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("API_KEY", "", "BATCHPROOF_API_KEY is set, and empty"),
        ("API_KEY", " \n", "BATCHPROOF_API_KEY is set, and empty"),
        ("APIKEY", "s3cret", "Is it BATCHPROOF_API_KEY?"),
        ("DECISION_LOG", "", "BATCHPROOF_DECISION_LOG is empty"),
        ("DECISION_LOGS", "log", "Is it BATCHPROOF_DECISION_LOG?"),
        ("SERVICE_HOST", "10.0.0.1", "There is no folder"),  # as Kubernetes sets it
    ],
)
def test_a_slip_in_a_variable_stops_the_server(cli, monkeypatch, tmp_path, name, value, words):
    monkeypatch.setenv(f"BATCHPROOF_{name}", value)
    monkeypatch.setattr("batchproof_service.process.server.log_to_stderr", lambda: None)
    result = cli("serve", tmp_path / "absent", "--port=0")
    assert (result.status, words in result.err) == (2, True)


def test_an_empty_value_is_not_taken_for_none(cli, ready):
    assert "--decision-log: is empty" in cli("serve", "--decision-log", "").err
    with pytest.raises(BatchproofError, match="api_key is set, and empty"):
        create_app(ready.parent, api_key="")


@pytest.mark.parametrize("option", ["--shape=features=30", "--max-length=8", "--device=cuda"])
def test_verify_refuses_an_option_for_another_kind_of_model(cli, ready, option):
    result = cli("verify", ready / "source.onnx" if "device" in option else ready, option)
    assert (result.status, f"{option.partition('=')[0]} is for" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("words", "slow"), [("--help", "numpy"), ("train --help", "onnx"), ("export --help", "onnx")]
)
def test_help_does_not_wait_for_the_libraries_that_do_the_work(words, slow):
    command = [sys.executable, "-X", "importtime", "-m", "batchproof", *words.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "batchproof.cli" in imports
    assert slow not in imports
