import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.gpu import check
from tests.wire import eventually


@pytest.fixture
def clone(root, ready, tmp_path):
    """What the README's commands need of a clone. Its .venv is this Python, already installed."""
    shutil.copy(root / "Makefile", tmp_path)
    shutil.copy(root / "pyproject.toml", tmp_path)
    shutil.copytree(ready.parent, tmp_path / "models" / ready.parent.name)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    python = f'exec "{sys.executable}"'
    scripts = {"python": python, "batchproof": f"{python} -m batchproof", "pip": "false"}
    for name, command in scripts.items():
        (programs / name).write_text(f'#!/bin/sh\n{command} "$@"\n')
        (programs / name).chmod(0o755)
    (programs / "activate").write_text(f'PATH="{programs}:$PATH"\n')
    (tmp_path / ".venv/installed").touch()
    return tmp_path


def commands_in(page):
    """The indented lines outside fences. A line indented further continues a command."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return [textwrap.dedent(c) for c in re.findall(r"(?m)^ {4}\S.*(?:\n {5}.*)*", prose)]


@pytest.mark.slow
def test_the_readmes_commands_run_as_typed(program, root, clone):
    for name in ("make", "curl"):
        program(name)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"PATH": os.defpath, "BATCHPROOF_PORT": str(port), "ORT_DISABLE_TELEMETRY": "1"}
    commands = commands_in(root / "README.md")
    commands.remove("make test")
    sourced, printed, log = "", {}, Path(clone, "server.log")
    with ExitStack() as stack:
        for command in commands:
            typed = command.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
            shell = [program("bash"), "-ec", f"{sourced}\nexec {typed}"]
            if command.startswith("source "):
                sourced = command
            elif command.startswith("batchproof serve"):
                stderr = stack.enter_context(log.open("wb"))
                server = subprocess.Popen(shell, cwd=clone, env=env, stderr=stderr)
                stack.enter_context(server)
                stack.callback(server.terminate)
                eventually(lambda s=server: '"serving"' in log.read_text() or s.poll() is not None)
                assert server.poll() is None, log.read_text()
            else:
                done = subprocess.run(shell, cwd=clone, env=env, capture_output=True, text=True)
                name = command.removeprefix("batchproof ").split()[0]
                # Whether plain onnxruntime changes this file's bits depends on the processor.
                plain = name == "verify" and command.split()[2].endswith(".onnx")
                assert done.returncode in ((0, 1) if plain else (0,)), done.stdout + done.stderr
                printed[name] = done.stdout

    others = {"predict", "evaluate", "inspect", "export", "verify"}
    assert printed.keys() == {"make", "train", "curl", *others}
    assert re.search(
        r"batchproof +0 of 569.*\n +training-mode batch norm +56\d of 569", printed["make"]
    )
    assert json.loads(printed["curl"])["predictions"][0]["prediction"] == "versicolor"
    assert len(printed["predict"].splitlines()) == 151
    assert "Rows changed" in printed["verify"]


def test_the_readmes_python_runs(root, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.startswith("[{'prediction': 0, 'probabilities': {'0': 0.9")


@pytest.mark.slow
def test_the_gpu_check_runs_on_the_cpu(tmp_path, capsys):
    assert check("cpu", tmp_path, budget=0)
    printed = capsys.readouterr().out
    assert "| 784-1024-1024-10 | exact | 0 | 0 |" in printed
    assert "| 784-1024-1024-10 | exact, every float64 value | 0 | 0 |" in printed
