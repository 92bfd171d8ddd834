"""The commands of docs/tutorial/audit.md, as they are typed there."""

import re
import shlex
import subprocess
from contextlib import ExitStack

from batchproof.serving import launch
from tests.loans import loans


def test_the_walk_from_training_to_the_auditor(root, cli, program, tmp_path, monkeypatch):
    page = (root / "docs/tutorial/audit.md").read_text(encoding="utf-8")
    commands = [shlex.split(c) for c in re.findall(r"^ {4}(\w.*(?:\n {6}.*)*)", page, re.MULTILINE)]
    monkeypatch.chdir(tmp_path)
    loans().drop(columns="loss").to_csv("loans.csv", index=False)
    said, server = [], None
    with ExitStack() as stack:
        for name, first, *rest in commands:
            if name == "curl":
                url = first.replace("http://127.0.0.1:8000", server.url)
                said.append(
                    subprocess.check_output([program("curl"), "-sf", url, *rest], text=True)
                )
            elif first == "serve":
                server = stack.enter_context(launch(*rest))
            else:
                result = cli(first, *rest)
                assert result.status == 0, result.err
                said.append(result.out)
    for expected in (
        "loans.csv",
        '"reasons"',
        "request application-1041, row 0, loans version 1",
        "The bits are the same.",
        "Version 2 of loans changes the label of",
    ):
        assert expected in "".join(said)
