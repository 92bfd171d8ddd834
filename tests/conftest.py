import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from hypothesis import settings

from batchproof.cli import main
from batchproof.compiler.export import export_model
from batchproof.runtime.devices import cuda_problem
from batchproof.serving import launch
from batchproof_training import train
from tests.bert import POSITIONS, texts, write_bert
from tests.graphs import export, graph, simple
from tests.loans import OUTCOME, QUICK, loans

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def ready():
    return ROOT / "models" / "breast-cancer" / "1"


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and (problem := cuda_problem(0)):
        pytest.skip(problem)
    return request.param


@pytest.fixture(scope="session")
def folder_in():
    """The folder that a variable names. Without the variable, the test is skipped."""

    def find(variable):
        return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))

    return find


@pytest.fixture(scope="session")
def program():
    """The path of a program. CI installs them all, so there a missing one is a failure."""

    def find(name):
        give_up = pytest.fail if os.environ.get("BATCHPROOF_CI") else pytest.skip
        return shutil.which(name) or give_up(f"{name} is not installed")

    return find


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def models(tmp_path_factory, ready):
    """A repository that tests read and never change."""
    models = tmp_path_factory.mktemp("models")
    shutil.copytree(ready, models / "breast-cancer/1")
    for norm in ("batch", "layer", "none"):
        for arithmetic in ("exact", "float32"):
            out = models / f"{norm}-{arithmetic}"
            train(loans(), out=out, norm=norm, arithmetic=arithmetic, **OUTCOME)
    train(loans(), target="loss", ignore=["outcome"], out=models / "loss", **QUICK)
    export(simple(3, "y = Gemm(x, w)", w=[[4.0, 1], [4, -2], [4, 3]]), models / "sums")
    lookup = graph(
        "(int64[N] item, float[N,4] context) => (float[N,4] vector, int64[N] best)",
        "e = Gather(table, item); vector = Add(e, context); "
        "best = ArgMax<axis=1, keepdims=0>(vector)",
        table=(10, 4),
    )
    export(lookup, models / "lookup")
    return models


@pytest.fixture(scope="session")
def text_models(tmp_path_factory, ready):
    """A repository with `bert`, which embeds texts, and a model that does not."""
    folder = tmp_path_factory.mktemp("text")
    source, tokenizer = write_bert(folder)
    (folder / "texts.txt").write_text("\n".join(texts(32)))
    options = {"pooling": "mean", "normalize": True, "calibrate": folder / "texts.txt"}
    export_model(
        source, folder / "models/bert", tokenizer=tokenizer, max_length=POSITIONS, **options
    )
    shutil.copytree(ready, folder / "models/breast-cancer/1")
    return folder / "models"


@pytest.fixture(scope="session")
def server(models):
    with launch(models, "--device=cpu") as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        yield client
