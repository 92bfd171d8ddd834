"""docs/tutorial/audit.md as it is typed there, with LightGBM and scikit-learn as its judges."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import lightgbm
from sklearn.metrics import roc_auc_score

from batchproof.serving import launch

URL = "http://127.0.0.1:8000"


def steps(page):
    """Each run of commands, with the output that is shown right after it."""
    text = re.sub(r"```python.*?```", "", page, flags=re.DOTALL)
    for block, shown in re.findall(r"\n\n((?: {4}.*\n)+)(?:\n```text\n([^`]*)```)?", text):
        yield (
            re.findall(r"^ {4}(\w.*(?:\n {6}.*)*)", block.replace("\\\n", ""), re.MULTILINE),
            shown,
        )


def pattern(line):
    """Figures depend on LightGBM's release, so they are judged apart."""
    parts = (r"\s+".join(map(re.escape, p.split())) for p in re.split(r"\S*(?:\d|\.\.\.)\S*", line))
    return ".*".join(parts)


def test_the_walk_from_a_lightgbm_file_to_a_detected_edit(
    root, cli, program, tmp_path, monkeypatch
):
    page = (root / "docs/tutorial/audit.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], made := {})
    said, statuses, walk = "", [], steps(page)
    for commands, shown in walk:
        output = ""
        for command in commands:
            name, *words = shlex.split(command)
            if name == "export":
                monkeypatch.setenv(*words[0].split("="))
            elif words[0] == "serve":
                serve(words[1:], next(walk)[0], program)
            elif name == "batchproof":
                result = cli(*words)
                statuses.append(result.status)
                output += result.err + result.out
            else:
                program(name)
                subprocess.run(command, shell=True, check=True)
        assert [line for line in shown.splitlines() if not re.search(pattern(line), output)] == []
        said += output
    assert statuses == [0] * 9 + [1]

    rows = made["new"].copy()
    rows.loc[77] = [31000, 0.62, 1, "own", 12]
    rows = rows.astype(made["new"].dtypes)
    first = lightgbm.Booster(model_file="first.txt").predict(rows.iloc[:, :4])
    second = lightgbm.Booster(model_file="second.txt").predict(rows)
    answers = json.loads(Path("answers.json").read_bytes())["predictions"]
    assert [a["prediction"] == "default" for a in answers] == list(first[:-1] >= 0.2)
    assert 0.2 <= first[-1] < 0.5
    assert re.search(r"The reasons given, for the .* of default:\n +\+[\d.]+ +debt_ratio", said)
    assert f"changes the label of {((first >= 0.2) != (second >= 0.2)).sum()} of 401" in said
    assert f" AUC {roc_auc_score(made['default'][3000:], first[:-1]):.4f}" in said
    assert "The chain of 401 records holds" in said
    assert "line 6 was changed" in said
    assert not any(b"applicant-77" in file.read_bytes() for file in Path("decisions").iterdir())


def serve(words, requests, program):
    *arguments, _, log = words
    with launch(*arguments) as server:
        for request in requests:
            words = shlex.split(request.replace(URL, server.url))[1:]
            subprocess.run([program("curl"), "-sf", *words], check=True)
        server.process.terminate()
        server.process.wait()
        shutil.copy(server.log, log)
