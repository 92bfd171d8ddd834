"""`evaluate --decision-log`, against a join by pandas and scikit-learn's metrics."""

import shutil

import pandas as pd
import pytest
from sklearn import metrics

from tests.decisions import Desk, files
from tests.loans import loans, records

LATER = loans(120, seed=4).assign(loan=range(1000, 1120))
LATER.loc[:4, "région"] = "islands"
ROWS, IDS = records(LATER.drop(columns="loan")), LATER.loan.tolist()


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """Version 1 answered the first 60 loans and version 2 the rest. Gives each one's risk."""
    folder = tmp_path_factory.mktemp("served")
    first = shutil.copytree(models / "batch-exact/1", folder / "loans/1")
    second = shutil.copytree(models / "none-exact/1", folder / "loans/2")
    with Desk(folder / "log") as desk:
        desk.ask(first, ROWS[70:80], IDS[:10], check=True)
        desk.ask(second, ROWS[80:90], IDS[:10], in_service=False)
        # Another worker, whose file is read after this one's, answers first.
        with Desk(folder / "log") as other:
            answers = other.ask(first, ROWS[:50], IDS[:50])
        answers += desk.ask(first, ROWS[50:60], IDS[50:60], explain=True)
        desk.ask(first, ROWS[60:63], IDS[:3], explain=True)
        answers += desk.ask(second, ROWS[60:100], list(map(str, IDS[60:100])))
        answers += desk.ask(second, ROWS[100:], IDS[100:], in_service=False)
        desk.ask(second, ROWS[:4], IDS[50:54])
        desk.ask(first, ROWS[:5], IDS[100:105], in_service=False)
        desk.ask(first, ROWS[:2], request="1000")
        desk.ask(models / "layer-exact", ROWS[60:], IDS[:60])
    return folder, LATER.assign(risk=[answer["probabilities"]["default"] for answer in answers])


@pytest.fixture
def evaluate(served, cli, tmp_path):
    def run(frame, *options, model="loans", file="outcomes.csv", log=served[0] / "log"):
        save = frame.to_csv if file.endswith(".csv") else frame.to_parquet
        save(tmp_path / file, index=False)
        return cli("evaluate", served[0] / model, tmp_path / file, "--decision-log", log, *options)

    return run


@pytest.mark.parametrize(("file", "kind"), [("o.csv", int), ("o.parquet", float)])
def test_each_version_is_judged_by_the_scores_that_it_gave(served, evaluate, file, kind):
    known = served[1][:110].assign(outcome=lambda f: f.outcome.mask(f.loan == 1020))
    strangers = pd.DataFrame({"loan": [1, 2, 3], "outcome": "repaid", "age": 1})
    outcomes = pd.concat([known[["loan", "outcome", "age"]], strangers]).astype({"loan": kind})
    result = evaluate(
        outcomes.sample(frac=1, random_state=0), "--key=loan", "--weight=age", file=file
    )
    assert result.status == 0
    shown = result.out.split("loans version ")[1:]
    for text, part in zip(shown, (known[:60], known[60:]), strict=True):
        part = part.dropna(subset="outcome")
        auc = metrics.roc_auc_score(part.outcome == "default", part.risk, sample_weight=part.age)
        loss = metrics.log_loss(part.outcome == "default", part.risk, sample_weight=part.age)
        assert all(x in text for x in (f"on {len(part)} rows", f" AUC {auc:.4f}", f"{loss:.4f}"))
    assert sorted(result.err.splitlines()) == [
        "Column 'région': 5 of the rows had a category that loans version 1 has not seen.",
        "Judged 10 answers from a version not then in service.",
        "Left out 1 decision of version 1 with no value for 'outcome'.",
        "Left out 10 checks.",
        "Left out 10 decisions with no outcome.",
        "Left out 2 decisions with no row id.",
        "Left out 22 other answers for the same ids. An id's decision is its first answer from "
        "the version in service.",
        f"Left out 3 rows of {file} with no decision.",
    ]


def test_a_versions_folder_keeps_to_that_version(evaluate):
    shown = evaluate(LATER, "--key=loan", model="loans/2").out
    assert (shown.startswith("loans version 2"), shown.count("loans version")) == (True, 1)
    assert "on 74 rows" in shown  # with its 14 answers for ids that version 1 decided


def test_an_altered_log_is_not_judged_in_silence(served, evaluate, tmp_path):
    _, file = files(log := shutil.copytree(served[0] / "log", tmp_path / "log"))
    file.write_bytes(file.read_bytes().replace(b":1030,", b":9030,"))
    result = evaluate(LATER, "--key=loan", log=log)
    assert (result.status, "The log was altered" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("frame", "options", "words"),
    [
        (LATER, [], "together"),
        (LATER, ["--key=lone"], "no column 'lone'"),
        (LATER, ["--key=loan", "--against=x"], "not allowed with"),
        (LATER.assign(loan="0" + LATER.loan.astype(str)), ["--key=loan"], "No decision of loans"),
        (LATER.iloc[[0, 1, 0]], ["--key=loan"], "row 3 (line 4), column 'loan': '1000' is in an"),
    ],
)
def test_what_cannot_be_joined_is_explained(evaluate, frame, options, words):
    result = evaluate(frame, *options)
    assert (result.status, words in result.err) == (2, True)
