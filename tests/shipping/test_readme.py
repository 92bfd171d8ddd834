import re
import subprocess
import sys

from benchmarks.gpu import check


def test_the_readmes_python_runs(root, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.startswith("[{'prediction': 0, 'probabilities': {'0': 0.9")


def test_links_in_the_docs_lead_somewhere(root):
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo_shows_the_promise_beside_its_control(cli):
    result = cli("demo")
    assert result.status == 0
    assert re.search(r"batchproof +0 of 569.*\n +training-mode batch norm +56\d of 569", result.out)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "batchproof", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search("numpy|onnx|fastapi", imported)


def test_the_gpu_check_runs_on_the_cpu(tmp_path, capsys):
    assert check("cpu", tmp_path, budget=0)
    assert "| 784-1024-1024-10 | exact | 0 | 0 |" in capsys.readouterr().out
