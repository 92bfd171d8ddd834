"""Running recorded rows again, through the version that answered and through a challenger."""

import json
import shutil

import pytest

from batchproof import export, load, replay
from batchproof_training import train
from tests.decisions import Desk, files, lines, write_lines
from tests.graphs import simple
from tests.loans import OUTCOME, loans, records

# The first version has never seen the islands, and the second knows them as risky.
ROWS = [
    row | {"région": "islands"} if n % 2 else row for n, row in enumerate(records(loans(40, 9)))
]
IDS = [f"p{n}" for n in range(len(ROWS))]


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(models / "batch-exact", folder / "loans")
    shutil.copytree(models / "sums", folder / "sums")
    frame = loans(seed=1).replace("south", "islands")
    train(frame[frame.columns[::-1]], out=folder / "loans", **OUTCOME)
    return folder


@pytest.fixture
def desk(tmp_path):
    with Desk(tmp_path / "log") as desk:
        yield desk


@pytest.fixture
def run(cli, folder, tmp_path):
    return lambda *options: cli("replay", tmp_path / "log", folder, *options)


def test_one_row_is_shown_as_it_was_sent(desk, folder, run):
    answers = desk.ask(folder / "loans/1", ROWS, IDS, request="first")
    shown = run("--id=p1").out
    assert "request first, row 1 (id p1), loans version 1" in shown
    assert all(text in shown for text in ("islands", f"{ROWS[1]['rate']}\n"))
    assert shown.count(repr(answers[1]["probabilities"]["default"])) == 2
    assert "Replayed 1 decision: 1 has the same bits" in shown
    assert run("--id=first").out.count("The bits are the same.") == 40
    assert "no row and no request" in run("--id=firs").err


def test_control_one_changed_bit_is_found(desk, folder, run, tmp_path):
    risk = desk.ask(folder / "loans/1", ROWS)[0]["probabilities"]["default"]
    (file,) = files(tmp_path / "log")
    record = json.loads(lines(tmp_path / "log")[0])
    record["outputs"]["probabilities"][0] = risk * (1 + 2**-23)
    write_lines(file, [json.dumps(record).encode(), *lines(tmp_path / "log")[1:]])
    assert "Differs: request r, row 0, loans version 1. The bits differ." in run().out


@pytest.mark.parametrize("label", [None, "default", "repaid"])
def test_reasons_are_worked_out_again(desk, folder, run, tmp_path, label):
    given = desk.ask(folder / "loans/1", ROWS[:2], IDS[:2], explain=True, explain_class=label)
    (decision,) = replay(tmp_path / "log", folder, id="p1").decisions
    assert decision.then == decision.now == given[1]
    assert "The bits and the reasons are the same." in run("--id=p1").out
    (file,) = files(tmp_path / "log")
    file.write_bytes(file.read_bytes().replace(b'"column":"age"', b'"column":"rate"', 1))
    assert "row 0 (id p0), loans version 1. The reasons differ." in run().out


def test_reasons_that_were_estimates_are_shown_as_such(desk, tmp_path, cli):
    frame = loans().assign(**{f"x{n}": loans(seed=n).rate for n in range(1, 9)})
    version = train(frame, out=tmp_path / "m", **OUTCOME | {"epochs": 1}).path
    (given,) = desk.ask(version, records(frame[:1]), explain=True)
    shown = cli("replay", tmp_path / "log", tmp_path / "m", "--id=r").out
    assert f"± {given['reasons'][0]['error']:.2g}" in shown
    assert all(text in shown for text in ("are estimates", "the reasons are the same"))


def test_checks_are_replayed_and_counted_apart(desk, folder, run):
    desk.ask(folder / "loans/1", ROWS[:3])
    desk.ask(folder / "loans/1", ROWS[:2], request="probe", check=True)
    shown = run("--against=2").out
    assert all(x in shown for x in ("5 have the same", "2 rows marked as a", "of 3 decisions"))
    assert "as a check" in run("--id=probe").out


def test_classes_with_other_names_are_not_taken_for_no_change(desk, tmp_path, cli):
    model, graph = tmp_path / "m", simple(2, "y = Softmax(x)")
    (source := tmp_path / "m.onnx").write_bytes(graph.SerializeToString())
    names = [[], ["no", "yes"], ["bad", "good"], ["yes", "no"]]
    for number, classes in enumerate(names, start=1):
        written = export(source, out=tmp_path / str(number), classes=classes)
        shutil.copytree(written, model / str(number))
    desk.ask(model / "2", [[1, 4], [4, 1]])
    for other, words in [(1, "no named classes"), (3, "the classes ['bad', 'good']")]:
        result = cli("replay", tmp_path / "log", model, f"--against={other}")
        assert (result.status, "changes the label" in result.out) == (2, False)
        assert f"It has {words}, and version 2 has the classes ['no', 'yes']" in result.out
    assert "label of 2 of 2" in cli("replay", tmp_path / "log", model, "--against=4").out
    desk.ask(model / "1", [[1, 4]])
    assert replay(tmp_path / "log", model, against=2).status == 2


@pytest.mark.parametrize("rows", [ROWS, [list(row.values()) for row in ROWS]], ids=["dict", "list"])
def test_a_challenger_sees_the_categories_that_were_sent(desk, folder, run, rows):
    ours, theirs = desk.ask(folder / "loans/1", rows, IDS), load(folder / "loans/2").predict(ROWS)
    blind = load(folder / "loans/2").predict([r | {"région": "?"} for r in ROWS[1::2]])
    assert [a["prediction"] for a in blind] != [a["prediction"] for a in theirs[1::2]]
    moved = sum(a["prediction"] != b["prediction"] for a, b in zip(ours, theirs, strict=True))
    assert f"Version 2 of loans changes the label of {moved} of 40" in run("--against=2").out
    assert repr(theirs[5]["probabilities"]["default"]) in run("--against=2", "--id=p5").out


def test_a_challenger_reads_rows_that_came_as_whole_inputs(desk, tmp_path):
    model = tmp_path / "m"
    (source := tmp_path / "m.onnx").write_bytes(
        simple(2, "y = MatMul(x, w)", w=[[1.0], [0]]).SerializeToString()
    )
    for columns in (["a", "b"], ["b", "a"]):
        export(source, out=model, columns=columns)
    desk.ask(model / "1", [{"x": [1, 4]}])
    assert replay(tmp_path / "log", model, against=2).challenges[0].largest_change == 3


def test_a_challenger_says_which_column_the_log_lacks(desk, tmp_path):
    (source := tmp_path / "m.onnx").write_bytes(simple(2, "y = Relu(x)").SerializeToString())
    for columns in (["a", "b"], ["a", "c"]):
        export(source, out=tmp_path / "m", columns=columns)
    desk.ask(tmp_path / "m/1", [{"a": 1, "b": 2, "c": 3}])
    found = replay(tmp_path / "log", tmp_path / "m", against=2)
    (why,) = found.challenges[0].left_out
    assert (found.status, why) == (2, "The log lacks 'c', which `serve --log-column` would keep.")


def test_a_category_that_the_log_lacks_is_not_guessed(desk, folder, run):
    desk.ask(folder / "loans/1", ROWS, tensors=True)
    shown = run("--against=2").out
    assert "of 20 decisions" in shown
    assert "20  The log does not say which unseen 'région' was sent." in shown


def test_a_challenger_meets_only_its_own_models_rows(desk, folder, run, tmp_path):
    desk.ask(folder / "sums", [[1, 2, 3]])
    assert (run("--against=2").status, "Nothing was" in run("--against=2").out) == (2, True)
    desk.ask(folder / "loans/1", ROWS)

    def challenged(against):
        found = replay(tmp_path / "log", folder, against=against)
        assert (found.status, found.same) == (0, 41)
        return {challenge.model: challenge.rows for challenge in found.challenges}

    for against in (2, "loans/1", load(folder / "loans/2").model_hash[:8]):
        assert challenged(against) == {"loans": 40}
    assert challenged(1) == {"loans": 40, "sums": 1}
    for against, words in [(3, "No model here has"), ("sums/2", "no version"), ("x/1", "named")]:
        assert words in run(f"--against={against}").err


def test_versions_of_one_hash_are_told_apart(desk, models, tmp_path, cli):
    model = shutil.copytree(models / "batch-float32", tmp_path / "m")
    manifest = shutil.copytree(model / "1", model / "2") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"run_rows": 1}))
    desk.ask(model / "2", ROWS)
    (model / "2").rename(model / "3")
    assert replay(tmp_path / "log", model, device="cpu").same == 40
    shutil.rmtree(model / "3")
    result = cli("replay", tmp_path / "log", model)
    assert (result.status, "none has the manifest.json" in result.out) == (2, True)


def test_what_cannot_be_replayed_hides_nothing_else(desk, folder, models, run, tmp_path):
    desk.ask(models / "loss", ROWS[:2])
    desk.ask(folder / "loans/1", ROWS)
    assert (run().status, "Not replayed, 2: loss version 1: No version" in run().out) == (2, True)
    (file,) = files(tmp_path / "log")
    file.write_bytes(b'"x"'.join(file.read_bytes().rsplit(b'"age"', 1)))
    assert all(text in run().out for text in ("39 have the same", "does not take"))


def test_a_log_of_format_1_replays(root):
    found = replay(root / "tests/logs/format-1", root / "tests/stored/format-1", device="cpu")
    assert (found.status, found.same, found.log.unchained) == (0, 18, 18)


def test_a_log_of_format_2_replays(root, monkeypatch):
    monkeypatch.setenv("BATCHPROOF_LOG_KEY", "stored")
    log = root / "tests/logs/format-2"
    found = replay(log / "decisions", root / "tests/stored/format-2", heads=log / "server.log")
    assert (found.status, found.same, found.checks, found.log.erased) == (0, 6, 1, 1)
