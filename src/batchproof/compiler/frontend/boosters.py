"""The files of LightGBM and XGBoost, with neither library installed, and their objects.

Treelite reads the trees. What it leaves out is read here: the columns' names, the real values of
their categories, what counts as missing, and the best iteration.
"""

import json
import re
import struct
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import treelite

from batchproof.compiler.frontend.imported import plain_labels
from batchproof.compiler.frontend.original import own_scores
from batchproof.compiler.frontend.treelite_model import Trees
from batchproof.errors import BatchproofError, first_line
from batchproof.tensors import Array

# LightGBM's own bound, below which a value is zero.
_ZERO = float(np.float32(1e-35))
# In a split's `decision_type`: whether it tests a category, and what it takes for missing.
_IS_CATEGORICAL, _MISSING, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 12, 4, 8
# UBJSON's markers for numbers, and `struct`'s.
_UBJSON = {"i": "b", "U": "B", "I": "h", "l": "i", "L": "q", "d": "f", "D": "d"}
_DAMAGED = (KeyError, IndexError, TypeError, ValueError, RecursionError, struct.error)


def read_booster(model: Any, rows: Any) -> Trees:
    """A Booster, or its scikit-learn wrapper. `rows` are any that the user gave for it."""
    types = dict(rows.dtypes) if hasattr(rows, "iloc") else {}
    categorical = {name: kind for name, kind in types.items() if str(kind) == "category"}
    is_wrapper = hasattr(model, "fit")
    if any(kind.__module__.startswith("lightgbm.") for kind in type(model).__mro__):
        booster = model.booster_ if is_wrapper else model
        names = {str(name).replace(" ", "_") for name in categorical}
        known = [i for i, name in enumerate(booster.feature_name()) if name in names]
        complete = len(known) == len(booster.pandas_categorical or ())
        trees = read_lightgbm(booster.model_to_string(), known if complete else ())
    else:
        booster = model.get_booster() if is_wrapper else model
        missing = getattr(model, "missing", None)
        if hasattr(rows, "nnz"):  # What a sparse matrix leaves out is missing, and not zero.
            missing = 0.0
        values = [kind.categories.tolist() for kind in categorical.values()]
        trees = read_xgboost(bytes(booster.save_raw("json")), missing, values, is_wrapper)
    if not is_wrapper or trees.library is None or trees.classifies != hasattr(model, "classes_"):
        return trees
    return replace(
        trees,
        classes=plain_labels(getattr(model, "classes_", ())),
        library=(trees.library[0], partial(own_scores, model)),
        labels=model.predict if trees.classifies else None,
    )


def read_lightgbm(text: str, category_columns: Sequence[int] = ()) -> Trees:
    """`category_columns` says which columns pandas held as categories, where that is known."""
    text = text.replace("\r\n", "\n")
    if "\nend of trees" not in text:
        raise BatchproofError("The LightGBM model is cut short. Save it again with save_model().")
    if "\nis_linear=1" in text:
        raise BatchproofError("Cannot export a LightGBM model that was fitted with linear_tree.")
    try:
        names = re.findall(r"^feature_names=(.*)$", text, re.MULTILINE)[0].split(" ")
        plain, zeros = _for_treelite(text)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.txt")
            file.write_text(plain, encoding="utf-8")
            model = treelite.frontend.load_lightgbm_model(file)
        categories = _lightgbm_categories(text, names, category_columns)
        ranges = [[*map(float, x[1:-1].split(":"))] if x[0] == "[" else [] for x in _ranges(text)]
        has_offset = _had_init_score(text)
    except (*_DAMAGED, treelite.TreeliteError) as error:
        raise BatchproofError(f"Cannot read the LightGBM model: {_problem(error)}.") from error
    if has_offset:
        raise BatchproofError(
            "Cannot export: the LightGBM model was fitted with an init_score, so each answer needs "
            "an offset that is not in the model. Fit it without one. For an exposure, fit the "
            "rate, with the exposure as its weight."
        )
    return Trees(
        model=model,
        dtype="float64",
        ranges=ranges,
        names=() if names[0] == "Column_0" else names,
        categories=categories,
        missing=dict.fromkeys(zeros, (-_ZERO, _ZERO)),
        library=_installed("lightgbm", lambda lgb, x: lgb.Booster(model_str=text).predict(x)),
    )


def read_xgboost(
    content: bytes,
    missing: float | None = None,
    known: Sequence[list[Any]] = (),
    is_wrapper: bool | None = None,
) -> Trees:
    """From JSON or UBJSON. `known` has the categories of the user's frame, if there is one.

    Only the scikit-learn wrapper knows what was `missing`, and only it stops at the best iteration.
    A file says whether the wrapper saved it.
    """
    try:
        is_json = re.match(rb'\s*{\s*"', content)
        document = json.loads(content) if is_json else _ubjson(BytesIO(content))
        learner = document["learner"]
        booster = learner["gradient_booster"]
        if booster["name"] == "gblinear":
            raise BatchproofError("Cannot export an XGBoost model whose booster is gblinear.")
        forest = booster.get("gbtree", booster)["model"]
        encodings = forest.pop("cats", {}).get("enc", [])
        best = int(learner["attributes"].get("best_iteration", -1)) + 1
        if is_wrapper is None:
            is_wrapper = "scikit_learn" in learner["attributes"]
        rounds = best if is_wrapper else 0
        if rounds:
            _keep_rounds(learner, forest, rounds)
        model = treelite.frontend.from_xgboost_json(json.dumps(document), allow_unknown_field=True)
        categories = {
            i: values for i, x in enumerate(encodings) if (values := _category_values(x, known))
        }
    except (*_DAMAGED, treelite.TreeliteError) as error:
        raise BatchproofError(
            f"Cannot read the XGBoost model: {_problem(error)}. Write it with save_model()."
        ) from error

    def predict(xgboost: Any, rows: Any) -> Any:
        matrix = xgboost.DMatrix(rows, missing=marker, enable_categorical=True)
        whole = xgboost.Booster(model_file=bytearray(content))
        votes = learner["objective"]["name"] == "multi:softmax"  # It would give only the class.
        scores = whole.predict(matrix, iteration_range=(0, rounds), output_margin=votes)
        return import_module("scipy.special").softmax(scores, axis=1) if votes else scores

    marker, notes = np.nan if missing is None else float(np.float32(missing)), []
    if rounds:
        notes.append(
            f"Training stopped early. The trees up to the best round, number {best}, are kept, as "
            "XGBoost's scikit-learn classes predict with those."
        )
    elif best:
        notes.append(
            "Training stopped early. All the trees are kept, as Booster.predict uses all. To keep "
            f"those up to the best round, export booster[:{best}]."
        )
    markers = {} if np.isnan(marker) else dict.fromkeys(range(model.num_feature), (marker, marker))
    return Trees(
        model=model,
        dtype="float32",
        names=learner.get("feature_names", ()),
        categories=categories,
        missing=markers,
        forgets_missing=missing is None,
        library=_installed("xgboost", predict),
        notes=notes,
    )


def _installed(
    name: str, predict: Callable[[Any, Any], Any]
) -> tuple[str, Callable[[Any], Array]] | None:
    if not (find_spec(name) and find_spec("pandas")):
        return None
    module = import_module(name)
    return f"{name} {module.__version__}", lambda rows: np.asarray(predict(module, rows))


def _ranges(text: str) -> list[str]:
    """For each column: [least:greatest], its categories' codes, or none."""
    return list(re.findall(r"^feature_infos=(.*)$", text, re.MULTILINE)[0].split(" "))


def _had_init_score(text: str) -> bool:
    """LightGBM starts from the labels' average unless it is given an init_score.

    It adds that average to the first tree, and then records a shrinkage of 1 for it. An average of
    exactly zero is left out too, as with two balanced classes, but then the first root is zero.
    """
    settings = dict(re.findall(r"^\[(\w+): (.*)\]$", text, re.MULTILINE))
    first = dict(re.findall(r"^(\w+)=(.*)$", text.partition("\nTree=1\n")[0], re.MULTILINE))
    usual = settings.get("boost_from_average") == "1" and settings.get("boosting") == "gbdt"
    if not usual or float(first.get("shrinkage", 1)) == 1:
        return False
    if settings["objective"] in ("gamma", "multiclass", "poisson", "tweedie"):
        return True
    # Any of these moves the root by itself.
    plain = ("scale_pos_weight", "bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")
    if settings["objective"] not in ("binary", "cross_entropy", "regression") or any(
        settings.get(name, "1") != "1" for name in plain
    ):
        return False
    return abs(float(first["internal_value"].partition(" ")[0] or 0)) > 1e-6


def _for_treelite(text: str) -> tuple[str, set[int]]:
    """The model with two rules that Treelite does not follow put in other words.

    A split with `zero_as_missing` is made to expect NaN, and its column is returned. A value of
    exactly minus the bound is zero too, so the threshold there moves just below it.
    """
    columns: set[int] = set()

    def mended(tree: re.Match[str]) -> str:
        kinds = list(map(int, tree[3].split()))
        for index, (column, kind) in enumerate(zip(tree[2].split(), kinds, strict=True)):
            if kind & (_MISSING | _IS_CATEGORICAL) == _ZERO_IS_MISSING:
                columns.add(int(column))
                kinds[index] = kind & ~_MISSING | _NAN_IS_MISSING
        below = repr(float(np.nextafter(-_ZERO, -1)))
        return tree[1].replace(f"{-_ZERO:.17g}", below) + " ".join(map(str, kinds))

    splits = r"^(split_feature=(.*)\n(?:(?:split_gain|threshold)=.*\n)*decision_type=)(.*)$"
    return re.sub(splits, mended, text, flags=re.MULTILINE), columns


def _lightgbm_categories(
    text: str, names: Sequence[str], known: Sequence[int]
) -> dict[int, list[Any]]:
    """The file lists the values of each pandas category in turn, but not which column it was."""
    *_, found, listed = text.rpartition("\npandas_categorical:")
    if not (values := json.loads(listed) if found else None):
        return {}
    declared = "".join(re.findall(r"^\[categorical_feature: ([\d,]*)\]$", text, re.MULTILINE))
    columns = known or sorted(
        {i for i, x in enumerate(_ranges(text)) if x != "none" and x[0] != "["}
        | set(map(int, filter(None, declared.split(","))))
    )
    if len(columns) != len(values):
        raise BatchproofError(
            f"The model has the values of {len(values)} pandas categories, and {len(columns)} "
            f"categorical columns ({', '.join(names[i] for i in columns)}), so it is not known "
            "which are whose. An ordered category does that. In Python, pass the model to "
            "batchproof.export with a few rows of the training frame as `calibrate`."
        )
    return dict(zip(columns, values, strict=True))


def _keep_rounds(learner: dict[str, Any], forest: dict[str, Any], rounds: int) -> None:
    classes = max(1, int(learner["learner_model_param"]["num_class"]))
    each = int(forest["gbtree_model_param"].get("num_parallel_tree", 1)) * classes
    starts = forest.pop("iteration_indptr", None) or range(0, len(forest["trees"]) + 1, each)
    count = starts[min(rounds, len(starts) - 1)]
    forest["gbtree_model_param"]["num_trees"] = str(count)
    for listed in (
        forest["trees"],
        forest["tree_info"],
        learner["gradient_booster"].get("weight_drop", []),
    ):
        del listed[count:]


def _category_values(encoding: dict[str, Any], known: Sequence[list[Any]]) -> list[Any]:
    """Numbers are listed as they are, and texts as their bytes end to end.

    From pandas, XGBoost 3.2 counts characters where it means bytes, and so loses the last few.
    """
    if not (offsets := encoding.get("offsets")):
        return list(encoding["values"])
    joined = bytes(value % 256 for value in encoding["values"])
    if joined.isascii():
        return [joined[start:end].decode() for start, end in pairwise(offsets)]
    for names in known:
        if len(names) == len(offsets) - 1 and "".join(map(str, names)).encode().startswith(joined):
            return names
    raise BatchproofError(
        "XGBoost cuts short the names of categories that are not ASCII, so its file does not say "
        "what they are. In Python, pass the model to batchproof.export with a few rows of the "
        "training frame as `calibrate`."
    )


def _ubjson(file: BytesIO, marker: str = "") -> Any:
    """One value of Universal Binary JSON, as XGBoost writes it."""

    def read(count: int) -> bytes:
        if len(data := file.read(count)) != count:
            raise ValueError("it is cut short")
        return data

    def skips(mark: str) -> bool:
        """Whether `mark` comes next. If so, it is read."""
        found = read(1) == mark.encode()
        if not found:
            file.seek(-1, 1)
        return found

    marker = marker or read(1).decode()
    if marker in _UBJSON:
        code = f">{_UBJSON[marker]}"
        return struct.unpack(code, read(struct.calcsize(code)))[0]
    if marker == "S":
        return read(_ubjson(file)).decode()
    if marker == "{":
        members = {}
        while not skips("}"):
            key = _ubjson(file, "S")
            members[key] = _ubjson(file)
        return members
    if marker != "[":
        return {"T": True, "F": False, "Z": None}[marker]
    kind = np.dtype(f">{_UBJSON[read(1).decode()]}") if skips("$") else None
    if not skips("#"):
        raise ValueError("a list has no length")
    count = _ubjson(file)
    if kind is None:
        return [_ubjson(file) for _ in range(count)]
    return np.frombuffer(read(count * kind.itemsize), kind).tolist()


def _problem(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", first_line(error))  # Treelite's time and place
