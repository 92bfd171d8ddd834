"""LightGBM's and XGBoost's own files and objects, against those libraries on unseen rows."""

import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import batchproof
from batchproof import BatchproofError, InputError, load
from batchproof.bundle.folder import open_bundle
from batchproof.compiler.frontend.boosters import read_lightgbm


def applicants(count, seed=0):
    """Times that float32 cannot tell apart, zeros, gaps, and confusing categories."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "opened at": 1.7e9 + rng.integers(0, 400, count),
        "late": rng.choice([0, 0, 1, 2, -1.5, np.nan], count),
        "branch": pd.Categorical(rng.choice([110, 35, 10, 7], count), [110, 35, 10, 7]),
        "job": pd.Categorical(rng.choice(["cook", "Cook", "NA", "pupil", None], count)),
    })  # fmt: skip
    risk = np.sin(frame["opened at"] / 30) + (frame.late == 0) + frame.late.isna() * 2.0
    risk += (frame.branch == 35) * 2.0 - (frame.job == "Cook") * 2.0 + (frame.job == "NA")
    return frame, risk + rng.normal(0, 0.3, count)


X, RISK = applicants(600)
UNSEEN, _ = applicants(200, seed=1)
TWO, THREE = (RISK > 1).astype(int), np.digitize(RISK, [0, 2])
SMALL = {"n_estimators": 8, "n_jobs": 1}
LIGHT = SMALL | {"verbose": -1, "min_child_samples": 5, "min_data_per_group": 5}
BOOST = SMALL | {"enable_categorical": True, "max_cat_to_onehot": 1}
FOREST = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}
MODELS = {
    "binary": (lambda: lightgbm.LGBMClassifier(**LIGHT, sigmoid=0.7), TWO),
    "multiclass": (lambda: lightgbm.LGBMClassifier(**LIGHT), THREE),
    "one against all": (lambda: lightgbm.LGBMClassifier(**LIGHT, objective="multiclassova"), THREE),
    "zero as missing": (lambda: lightgbm.LGBMRegressor(**LIGHT, zero_as_missing=True), RISK),
    "no missing": (lambda: lightgbm.LGBMRegressor(**LIGHT, use_missing=False), RISK),
    "poisson": (lambda: lightgbm.LGBMRegressor(**LIGHT, objective="poisson"), RISK.abs()),
    "square root": (lambda: lightgbm.LGBMRegressor(**LIGHT, reg_sqrt=True), RISK),
    "forest": (lambda: lightgbm.LGBMClassifier(**LIGHT, **FOREST), THREE),
    "xgboost binary": (lambda: xgboost.XGBClassifier(**BOOST), TWO),
    "xgboost multiclass": (lambda: xgboost.XGBClassifier(**BOOST), THREE),
    "xgboost votes": (lambda: xgboost.XGBClassifier(**BOOST, objective="multi:softmax"), THREE),
    "xgboost tweedie": (lambda: xgboost.XGBRegressor(**BOOST, objective="reg:tweedie"), RISK.abs()),
    "xgboost dart": (lambda: xgboost.XGBRegressor(**BOOST, booster="dart", rate_drop=0.3), RISK),
}


def scores(answers):
    return np.array([list(x.get("probabilities", {"": x["prediction"]}).values()) for x in answers])


def own_scores(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows).reshape(len(rows), -1)


def saved(model, folder, ending=".json"):
    light = hasattr(model, "booster_")
    (model.booster_ if light else model).save_model(
        file := folder / f"m{'.txt' if light else ending}"
    )
    return file


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_its_librarys_answers_for_the_users_frame(name, tmp_path):
    build, target = MODELS[name]
    model = build().fit(X, target)
    ours = load(batchproof.export(saved(model, tmp_path), out=tmp_path / "out", arithmetic="exact"))
    answers = ours.predict(UNSEEN)
    np.testing.assert_allclose(scores(answers), own_scores(model, UNSEEN), rtol=2e-6, atol=1e-6)
    if hasattr(model, "classes_"):
        assert [answer["prediction"] for answer in answers] == model.predict(UNSEEN).tolist()


def test_xgboost_keeps_the_trees_that_the_class_which_saved_it_predicts_with(cli, tmp_path):
    options = BOOST | {"n_estimators": 40, "learning_rate": 1.5, "early_stopping_rounds": 6}
    model = xgboost.XGBClassifier(**options).fit(
        X, TWO, eval_set=[(X[:99], TWO[99:198])], verbose=0
    )
    best = model.predict_proba(UNSEEN)[:, 1]
    every = model.get_booster().predict(xgboost.DMatrix(UNSEEN, enable_categorical=True))
    assert np.abs(best - every).max() > 0.01
    for saver, ending, expected, note in (
        (model, ".ubj", best, "up to the best round, number"),
        (model.get_booster(), ".json", every, "All the trees are kept"),
    ):
        assert note in cli("export", saved(saver, tmp_path, ending), "--out", tmp_path / "o").out
        ours = scores(load(tmp_path / "o").predict(UNSEEN))[:, 1]
        np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_a_marker_that_xgboosts_file_forgets_is_asked_for_and_then_read(cli, tmp_path):
    marked = X.fillna({"late": -999})
    model = xgboost.XGBRegressor(**BOOST, missing=-999).fit(marked, RISK)
    marked.to_csv(tmp_path / "rows.csv", index=False)
    given = saved(model, tmp_path), "--out", tmp_path / "o", "--calibrate", tmp_path / "rows.csv"
    asked = cli("export", *given)
    assert (asked.status, "pass --missing=-999" in asked.err) == (2, True)
    assert cli("export", *given, "--missing", "-999").status == 0
    ours = load(tmp_path / "o")
    for rows in (marked, marked.astype(object).to_dict("records")):
        np.testing.assert_allclose(scores(ours.predict(rows)), own_scores(model, marked), atol=2e-6)
    assert cli("export", *given, "--missing", "").status == 0


@pytest.mark.parametrize(
    ("objective", "target"), [("poisson", RISK.abs()), ("binary", np.arange(len(X)) % 2)]
)
def test_a_model_that_needs_an_offset_is_refused(objective, target):
    """Balanced classes start from zero too, and need none."""
    model = lightgbm.LGBMRegressor(**LIGHT, objective=objective)
    read_lightgbm(model.fit(X, target).booster_.model_to_string())
    with pytest.raises(BatchproofError, match="fitted with an init_score"):
        read_lightgbm(model.fit(X, target, init_score=RISK / 4).booster_.model_to_string())


def test_names_from_a_header_in_another_order_are_refused(tmp_path):
    frame = X[["opened at", "late"]]
    model = lightgbm.LGBMRegressor(**LIGHT).fit(frame.to_numpy(), RISK)
    swapped = frame[["late", "opened at"]]
    with pytest.raises(BatchproofError, match="seem to be in another order"):
        batchproof.export(model, out=tmp_path, calibrate=swapped)
    ours = load(batchproof.export(model, out=tmp_path, calibrate=swapped, columns=list(frame)))
    expected = model.booster_.predict(frame.to_numpy())
    np.testing.assert_allclose(scores(ours.predict(swapped))[:, 0], expected, atol=1e-6)


def test_a_float32_category_is_known_however_it_is_written(tmp_path):
    rates = np.array([0.1, 0.2, 0.7], np.float32)[np.arange(90) % 3]
    frame = pd.DataFrame({"rate": pd.Categorical(rates)})
    model = lightgbm.LGBMRegressor(**LIGHT).fit(frame, rates)
    ours = load(batchproof.export(model, out=tmp_path))
    for rows in (frame[:3], [[0.1], [0.2], [0.7]], [[float(rate)] for rate in rates[:3]]):
        np.testing.assert_allclose(scores(ours.predict(rows))[:, 0], model.predict(frame[:3]), 1e-6)


def test_an_object_keeps_its_classes_and_its_marker_for_missing(tmp_path):
    named = lightgbm.LGBMClassifier(**LIGHT).fit(X, np.where(TWO, "default", "repaid"))
    (answer,) = load(batchproof.export(named, out=tmp_path / "a")).predict(UNSEEN[:1])
    assert (answer["prediction"], *answer["probabilities"]) == (
        *named.predict(UNSEEN[:1]),
        "default",
        "repaid",
    )
    marked = xgboost.XGBRegressor(**BOOST, missing=-1.5).fit(X, RISK)
    ours = load(batchproof.export(marked, out=tmp_path / "b")).predict(UNSEEN)
    np.testing.assert_allclose(scores(ours), own_scores(marked, UNSEEN), atol=2e-6)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("m"), lightgbm.LGBMClassifier(**LIGHT).fit(X, TWO)
    file = saved(model, folder)
    return model, file, batchproof.export(file, out=folder / "out", classes=["repaid", "default"])


def test_a_csv_gets_the_answers_that_its_frame_gets(exported, cli, tmp_path):
    UNSEEN.to_csv(tmp_path / "rows.csv", index=False, sep=";")
    assert (
        cli("predict", exported[2], tmp_path / "rows.csv", "--out", tmp_path / "o.csv").status == 0
    )
    written = pd.read_csv(tmp_path / "o.csv")
    assert list(written) == ["prediction", "probability_repaid", "probability_default"]
    np.testing.assert_allclose(written.iloc[:, 1:], own_scores(exported[0], UNSEEN), atol=1e-7)


def test_an_unseen_category_is_missing_as_in_the_library_and_is_named(exported):
    row = {"opened at": 1.7e9, "late": 1, "branch": 35.0, "job": "COOK"}
    unseen, missing = load(exported[2]).predict([row, row | {"job": None}])
    assert unseen == missing | {"unseen": ["job"]}


def test_neither_library_is_needed(exported, tmp_path):
    script = (
        "import sys, batchproof; sys.modules.update(lightgbm=None, xgboost=None, pandas=None)\n"
        "batchproof.export(sys.argv[1], out=sys.argv[2], classes=['repaid', 'default'])"
    )
    subprocess.run([sys.executable, "-c", script, exported[1], tmp_path], check=True)
    assert load(tmp_path).model_hash == load(exported[2]).model_hash
    assert open_bundle(tmp_path).stats().parity[-1].against.startswith("Treelite")


def test_a_code_that_is_not_whole_is_an_error(tmp_path):
    codes = X.assign(branch=X.branch.cat.codes).drop(columns="job").to_numpy()
    model = lightgbm.LGBMRegressor(**LIGHT).fit(codes, RISK, categorical_feature=[2])
    ours = load(batchproof.export(model, out=tmp_path))
    np.testing.assert_allclose(
        scores(ours.predict(codes))[:, 0], model.booster_.predict(codes), atol=1e-6
    )
    with pytest.raises(InputError, match=r"2\.5 is not a whole number"):
        ours.predict([[1.7e9, 0, 2.5]])


def test_an_ordered_category_needs_the_frame_to_be_told_apart(tmp_path):
    frame = X.assign(branch=X.branch.cat.as_ordered())
    model = lightgbm.LGBMRegressor(**LIGHT).fit(frame, RISK)
    with pytest.raises(BatchproofError, match="not known which are whose"):
        batchproof.export(saved(model, tmp_path), out=tmp_path / "out")
    ours = load(batchproof.export(model, out=tmp_path / "out", calibrate=frame)).predict(frame)
    np.testing.assert_allclose(scores(ours)[:, 0], model.predict(frame), atol=1e-6)


def test_linear_trees_are_refused(tmp_path):
    model = lightgbm.LGBMRegressor(**LIGHT, linear_tree=True).fit(X, RISK)
    with pytest.raises(BatchproofError, match="linear_tree"):
        batchproof.export(model, out=tmp_path)


@pytest.mark.parametrize("ending", [".txt", ".json", ".ubj"])
def test_a_file_that_is_cut_short_is_refused_in_words(ending, exported, cli, tmp_path):
    file = (
        exported[1]
        if ending == ".txt"
        else saved(MODELS["xgboost binary"][0]().fit(X, TWO), tmp_path, ending)
    )
    (tmp_path / "cut").write_bytes(file.read_bytes()[:3000])
    result = cli("export", tmp_path / "cut", "--out", tmp_path / "out")
    assert (result.status, "LightGBM" in result.err or "XGBoost" in result.err) == (2, True)


def test_categories_with_accents_come_from_lightgbms_file_and_from_xgboosts_frame(tmp_path):
    frame = X.assign(job=X.job.cat.rename_categories({"pupil": "élève"}))
    light, boost = lightgbm.LGBMRegressor(**LIGHT), xgboost.XGBRegressor(**BOOST)
    for model in (light, boost):
        model.fit(frame, RISK + 3 * (frame.job == "élève"))
    with pytest.raises(BatchproofError, match="cuts short the names"):
        batchproof.export(saved(boost, tmp_path), out=tmp_path / "out")
    for model, source, rows in ((light, saved(light, tmp_path), None), (boost, boost, frame)):
        ours = load(batchproof.export(source, out=tmp_path / "out", calibrate=rows)).predict(frame)
        np.testing.assert_allclose(scores(ours), own_scores(model, frame), atol=2e-6)
